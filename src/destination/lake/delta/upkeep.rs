//! Keeps a table quick to open and its folder small: checkpoints, log clean-up and vacuum.

use std::collections::HashSet;
use std::time::Duration;

use serde_json::json;

use super::commits::{self, LOG, checkpoint_name, last_checkpoint_name, version_of};
use super::table::DeltaTable;
use super::{protocol, vectors};
use crate::destination::Pending;
use crate::destination::lake::damage::require_whole_files;
use crate::destination::lake::format::{Table, conflict};
use crate::destination::objects::Listed;
use crate::env::Instant;
use crate::env::disk::IfExists;
use crate::error::Result;
use crate::model::Millis;

const CHECKPOINT_COMMITS: u64 = 50;
/// Scattered updates put two actions for each data file into every commit. Readers replay them all, and so does
/// the next checkpoint, while merges wait.
const CHECKPOINT_ACTIONS: usize = 4000;
/// A checkpoint lists every file, so a large table waits for more actions than that.
const CHECKPOINT_ACTIONS_PER_FILE: usize = 8;
/// A temporary file of this age is no longer being written.
const LEFTOVER_AGE: Duration = Duration::from_mins(10);

pub fn checkpoint_if_due(table: &mut DeltaTable) -> Result<()> {
    let shared = table.shared.clone();
    let commits = table.version.number - table.checkpointed.unwrap_or(0);
    // Vacuum goes by checkpoints, so a table that has gone quiet needs one too.
    let is_quiet = table.version.committed_at < shared.clock.expiry(shared.settings.retention / 4);
    if is_log_long(commits, table.later_actions, table.files.len()) || (commits > 0 && is_quiet) {
        shared.env.fail_points.around("checkpoint", || checkpoint(table))?;
    }
    Ok(())
}

/// By what has been committed since the last checkpoint.
fn is_log_long(commits: u64, actions: usize, files: usize) -> bool {
    commits >= CHECKPOINT_COMMITS || actions >= CHECKPOINT_ACTIONS.max(CHECKPOINT_ACTIONS_PER_FILE * files)
}

/// The file appears whole or not at all, and only then does `_last_checkpoint` point to it.
pub fn checkpoint(table: &mut DeltaTable) -> Result<()> {
    let version = table.version.number;
    let (contents, actions) = table.shared.kernel.checkpoint(table.snapshot()?)?;
    let hint = json!({ "version": version, "size": actions, "sizeInBytes": contents.len(), "numOfAddFiles": table.files.len() });
    table.folder.at(&checkpoint_name(version)).write(contents, IfExists::Replace)?;
    table.folder.at(&last_checkpoint_name()).write(hint.to_string().into_bytes(), IfExists::Replace)?;
    table.checkpointed = Some(version);
    table.later_actions = 0;
    Ok(())
}

pub fn vacuum_if_due(table: &mut DeltaTable, pending: &Pending<'_>) -> Result<()> {
    let is_due = table.vacuumed_at.is_none_or(|time| time.elapsed() >= table.shared.settings.retention / 4);
    if is_due && table.checkpointed.is_some() {
        require_whole_files(table)?;
        vacuum(table, pending)?;
        table.vacuumed_at = Some(Instant::now());
    }
    Ok(())
}

/// Forgets the versions before the newest expired checkpoint, and the files that only they used.
fn vacuum(table: &mut DeltaTable, pending: &Pending<'_>) -> Result<()> {
    let clock = table.shared.clock.clone();
    let expiry = clock.expiry(protocol::retention(&table.metadata, table.shared.settings.retention));
    let log = table.folder.at(LOG);
    let mut entries = log.list()?;
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    let Some((oldest, written_at)) = expired_checkpoint(table, &entries, expiry)? else { return Ok(()) };
    let used = files_in_use(table, oldest)?;
    table.removed_at.retain(|_, removed_at| *removed_at > expiry);

    let leftover_before = written_at.min(clock.expiry(LEFTOVER_AGE));
    let is_leftover = |entry: &Listed| is_temporary(&entry.name) && entry.modified < leftover_before;
    let may_forget = protocol::permits_log_cleanup(&table.metadata);
    let is_forgotten = |entry: &Listed| may_forget && version_of(entry).is_some_and(|version| version < oldest);
    let stale = entries.iter().filter(|entry| is_forgotten(entry) || is_leftover(entry));
    log.delete(&stale.map(|entry| entry.name.clone()).collect::<Vec<_>>())?;

    let is_garbage = |entry: &Listed| {
        let is_unused = !used.contains(&entry.name) && !table.removed_at.contains_key(&entry.name);
        is_leftover(entry)
            || (is_data(&entry.name) && entry.modified < written_at && is_unused && !pending(&entry.name))
    };
    let garbage: Vec<_> = table.folder.list()?.into_iter().filter(is_garbage).map(|entry| entry.name).collect();
    // A table that was restored meanwhile needs other files.
    if !table.is_current()? {
        return Err(conflict());
    }
    table.folder.delete(&garbage)
}

fn is_data(name: &str) -> bool {
    !name.starts_with(['_', '.']) && (name.ends_with(".parquet") || name.starts_with("deletion_vector_"))
}

fn is_temporary(name: &str) -> bool {
    name.starts_with('.') && name.ends_with(".tmp")
}

/// Leaves only the newest version, and its files. Old commits go too, since their statistics name keys.
pub fn forget_past(table: &mut DeltaTable, pending: &Pending<'_>) -> Result<Vec<String>> {
    checkpoint(table)?;
    let (log, newest) = (table.folder.at(LOG), table.version.number);
    let may_forget = protocol::permits_log_cleanup(&table.metadata);
    let is_past = |entry: &Listed| {
        version_of(entry).is_some_and(|version| may_forget && version < newest) || is_temporary(&entry.name)
    };
    let past: Vec<_> = log.list()?.into_iter().filter(is_past).map(|entry| entry.name).collect();
    let used = files_in_use(table, newest)?;
    let is_garbage = |name: &String| is_temporary(name) || (is_data(name) && !used.contains(name) && !pending(name));
    let garbage: Vec<_> = table.folder.list_deeply()?.into_iter().map(|entry| entry.name).filter(is_garbage).collect();
    if !table.is_current()? {
        return Err(conflict());
    }
    log.delete(&past)?;
    table.folder.delete(&garbage)?;
    log.sync(1)?;
    let kept = format!(
        "the log of {}: unset its property delta.enableExpiredLogCleanup, and erase again",
        table.folder.name()
    );
    Ok(Vec::from_iter((!may_forget).then_some(kept)))
}

/// The newest checkpoint that is older than `expiry`, and its file's time.
///
/// A file's time comes from the store's clock, which may have been behind. So its commit must be as old.
fn expired_checkpoint(table: &DeltaTable, entries: &[Listed], expiry: Millis) -> Result<Option<(u64, Millis)>> {
    for entry in entries.iter().rev() {
        if entry.name.ends_with(".checkpoint.parquet")
            && entry.modified <= expiry
            && let Some(version) = version_of(entry).filter(|version| Some(*version) <= table.checkpointed)
            && commits::time_of(&table.folder, version)?.is_none_or(|time| time <= expiry)
        {
            return Ok(Some((version, entry.modified)));
        }
    }
    Ok(None)
}

/// The data and vector files of the newest version and of the version `oldest`.
fn files_in_use(table: &DeltaTable, oldest: u64) -> Result<HashSet<String>> {
    let kernel = &table.shared.kernel;
    let mut names = HashSet::new();
    for add in kernel.files(kernel.snapshot(&table.folder, oldest)?)? {
        names.insert(add.file().name());
        names.extend(add.deletion_vector.and_then(|vector| vectors::file_name(&table.folder, &vector)));
    }
    for file in table.files.values() {
        names.insert(file.name());
        names.extend(table.marks_of(file).map(|(name, _)| name));
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_long_after_many_commits_or_after_a_few_that_touch_many_files() {
        for case @ (commits, actions, files, expected) in [
            (49, 300, 10, false),
            (50, 300, 10, true),
            (7, 3900, 280, false),
            (8, 4400, 280, true),
            (1, 10_000, 5000, false),
            (4, 40_000, 5000, true),
        ] {
            assert_eq!(is_log_long(commits, actions, files), expected, "{case:?}");
        }
    }
}
