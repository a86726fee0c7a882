//! One Delta table's newest version. A commit creates the next log file only if that does not exist.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use delta_kernel::SnapshotRef;
use roaring::RoaringTreemap;

use super::actions::{Action, Add, Column, Metadata, Protocol, Remove, Txn, Vector, VectorStorage};
use super::commits::{self, Version, commit_name};
use super::{Shared, kernel, metadata, protocol, statistics, upkeep, vectors};
use crate::destination::Ledgers;
use crate::destination::lake::data;
use crate::destination::lake::format::{Commit, File, Operation, Table};
use crate::destination::lake::statistics::ranges;
use crate::destination::marks::OWNER_PROPERTY;
use crate::destination::objects::Storage;
use crate::destination::{Definition, Pending, Stamp};
use crate::env::Instant;
use crate::error::{Error, Result};
use crate::model::deployment::Owner;
use crate::model::ids::Sequence;
use crate::model::{Field, Millis};

/// The `txn` action's application whose version is the table's high-water mark.
const HIGH_WATER_MARK: &str = "tailwater/synced_at";

#[derive(Clone)]
pub struct DeltaTable {
    pub(super) shared: Arc<Shared>,
    pub folder: Storage,
    pub version: Version,
    /// The kernel's view of `version`, from loading until the next commit.
    loaded: Option<SnapshotRef>,
    protocol: Protocol,
    pub metadata: Metadata,
    pub files: BTreeMap<String, File>,
    /// By data file.
    vectors: HashMap<String, Vector>,
    /// By data file, as their `add` actions have them.
    statistics: HashMap<String, String>,
    /// The rows of the vectors that this process has written.
    written_vectors: HashMap<String, RoaringTreemap>,
    /// The stamps that were read or written, by series.
    stamps: HashMap<String, Option<Sequence>>,
    /// Once it has been read or written.
    high_water_mark: Option<i64>,
    pub checkpointed: Option<u64>,
    /// Those that this process has committed since then.
    pub later_actions: usize,
    pub vacuumed_at: Option<Instant>,
    /// When each data or vector file was last removed, for those that this process removed.
    pub removed_at: HashMap<String, Millis>,
}

impl DeltaTable {
    fn new(shared: Arc<Shared>, folder: Storage, version: Version, protocol: Protocol, metadata: Metadata) -> Self {
        DeltaTable {
            shared,
            folder,
            version,
            loaded: None,
            protocol,
            metadata,
            files: BTreeMap::new(),
            vectors: HashMap::new(),
            statistics: HashMap::new(),
            written_vectors: HashMap::new(),
            stamps: HashMap::new(),
            high_water_mark: None,
            checkpointed: None,
            later_actions: 0,
            vacuumed_at: None,
            removed_at: HashMap::new(),
        }
    }

    pub(super) fn create(shared: Arc<Shared>, folder: Storage, definition: &Definition) -> Result<DeltaTable> {
        let has_vectors = shared.settings.deletion_vectors && definition.owner.is_some();
        let protocol = protocol::for_new_table(has_vectors);
        let metadata = metadata::for_new_table(&shared, definition, has_vectors);
        let actions = [Action::Protocol(protocol.clone()), Action::Metadata(metadata.clone())];
        let version = commits::write(&shared, &folder, 0, "CREATE TABLE", &actions)?;
        Ok(DeltaTable { high_water_mark: Some(0), ..DeltaTable::new(shared, folder, version, protocol, metadata) })
    }

    pub(super) fn replay(shared: Arc<Shared>, folder: Storage, mut version: Version) -> Result<DeltaTable> {
        let snapshot = shared.kernel.snapshot(&folder, version.number)?;
        let configuration = snapshot.table_configuration();
        let protocol = serde_json::from_value(serde_json::to_value(configuration.protocol())?)?;
        let metadata = serde_json::from_value(serde_json::to_value(configuration.metadata())?)?;
        version.committed_at = version.committed_at.min(shared.clock.now());
        let mut table = DeltaTable::new(shared, folder, version, protocol, metadata);
        table.checkpointed = snapshot.log_segment().checkpoint_version;
        for add in table.shared.kernel.files(snapshot.clone())? {
            table.require_own(&add)?;
            table.apply_add(add);
        }
        table.loaded = Some(snapshot);
        Ok(table)
    }

    /// Refuses a file that is borrowed from elsewhere, as a shallow clone's are.
    fn require_own(&self, add: &Add) -> Result<()> {
        let is_elsewhere = |vector: &Vector| {
            vector.storage_type == VectorStorage::ByPath && vectors::file_name(&self.folder, vector).is_none()
        };
        if url::Url::parse(&add.path).is_ok() || add.deletion_vector.as_ref().is_some_and(is_elsewhere) {
            return Err(Error::operator(
                "the Delta table names files by absolute paths, which Tailwater cannot follow",
            )
            .hint(protocol::UNDO_HINT));
        }
        Ok(())
    }

    pub fn snapshot(&self) -> Result<SnapshotRef> {
        self.loaded.clone().map_or_else(|| self.shared.kernel.snapshot(&self.folder, self.version.number), Ok)
    }

    /// The `txn` action's application. With the table's id in it, no stamp outlives a replacement of the table.
    fn application(&self, series: &str) -> String {
        format!("tailwater/{}/{series}", self.metadata.id)
    }

    fn write(&mut self, operation: &'static str, actions: Vec<Action>) -> Result<()> {
        self.version = commits::write(&self.shared, &self.folder, self.version.number + 1, operation, &actions)?;
        self.loaded = None;
        self.later_actions += actions.len();
        for action in actions {
            match action {
                Action::Protocol(protocol) => self.protocol = protocol,
                Action::Metadata(metadata) => self.metadata = metadata,
                Action::Remove(remove) => self.apply_remove(&remove),
                Action::Add(add) => self.apply_add(add),
                Action::CommitInfo(_) | Action::Txn(_) => {}
            }
        }
        Ok(())
    }

    fn apply_add(&mut self, add: Add) {
        let file = add.file();
        self.removed_at.remove(&file.name());
        self.files.insert(add.path.clone(), file);
        self.statistics.extend(add.stats.map(|text| (add.path.clone(), text)));
        self.vectors.extend(add.deletion_vector.map(|vector| (add.path, vector)));
    }

    fn apply_remove(&mut self, Remove { path, .. }: &Remove) {
        let data = self.files.remove(path).map(|file| file.name());
        let vector = self.vectors.remove(path).and_then(|vector| vectors::file_name(&self.folder, &vector));
        self.written_vectors.remove(path);
        self.statistics.remove(path);
        self.removed_at.extend(data.into_iter().chain(vector).map(|name| (name, self.version.committed_at)));
    }

    fn statistics_of(&self, file: &File) -> Result<serde_json::Value> {
        if self.files.contains_key(&file.path) {
            return Ok(statistics::parse(self.statistics.get(&file.path).map(String::as_str)));
        }
        Ok(statistics::of_new_file(file, &ranges(&data::footer(&self.folder, &file.name(), file.bytes)?)))
    }

    /// The `protocol` and `metaData` actions of a commit.
    fn definition_actions(&self, commit: &Commit) -> Result<Vec<Action>> {
        let mut metadata = metadata::after(&commit.operation, &self.metadata, &self.folder)?;
        let mut actions = Vec::new();
        if !commit.add_marked.is_empty() && !protocol::supports_vectors(&self.protocol) {
            actions.push(Action::Protocol(protocol::adding_vectors(&self.protocol)));
            let metadata = metadata.get_or_insert_with(|| self.metadata.clone());
            metadata.configuration.insert(protocol::ENABLE_VECTORS.into(), "true".into());
        }
        actions.extend(metadata.map(Action::Metadata));
        Ok(actions)
    }
}

fn operation_name(operation: &Operation) -> &'static str {
    match operation {
        Operation::Merge => "MERGE",
        Operation::Overwrite => "WRITE",
        Operation::Delete | Operation::Erase => "DELETE",
        Operation::Compact => "OPTIMIZE",
        Operation::AddColumns(_) => "ADD COLUMNS",
        Operation::Retype(_) => "CHANGE COLUMN",
        Operation::SetOwner(_) => "SET TBLPROPERTIES",
    }
}

impl Table for DeltaTable {
    fn folder(&self) -> &Storage {
        &self.folder
    }

    fn files(&self) -> &BTreeMap<String, File> {
        &self.files
    }

    fn deleted_rows(&self, file: &File) -> Result<RoaringTreemap> {
        match (self.written_vectors.get(&file.path), self.vectors.get(&file.path)) {
            (Some(known), _) => Ok(known.clone()),
            (None, Some(vector)) => vectors::read(&self.folder, file, vector),
            (None, None) => Ok(RoaringTreemap::new()),
        }
    }

    fn marks_of(&self, file: &File) -> Option<(String, u64)> {
        let vector = self.vectors.get(&file.path)?;
        Some((vectors::file_name(&self.folder, vector)?, vector.stored_range().end))
    }

    fn fields(&self) -> Result<Vec<Field>> {
        Ok(self.metadata.columns()?.iter().filter_map(Column::field).collect())
    }

    fn arrow_schema(&self) -> Result<SchemaRef> {
        kernel::arrow_schema(&self.metadata)
    }

    fn owner(&self) -> Option<Owner> {
        self.metadata.property(OWNER_PROPERTY).and_then(Owner::from_json)
    }

    fn stamp(&mut self, series: &str) -> Result<Option<Sequence>> {
        if let Some(known) = self.stamps.get(series) {
            return Ok(*known);
        }
        let mut merged = self.shared.kernel.transaction(&*self.snapshot()?, &self.application(series))?.map(Sequence);
        if merged.is_some() && commits::is_restored(&self.folder, self.version.number)? {
            merged = None;
        }
        self.stamps.insert(series.to_owned(), merged);
        self.loaded = None;
        Ok(merged)
    }

    fn high_water_mark(&mut self) -> Result<i64> {
        if self.high_water_mark.is_none() {
            let stored = self.shared.kernel.transaction(&*self.snapshot()?, HIGH_WATER_MARK)?;
            self.high_water_mark = Some(stored.unwrap_or(0).cast_signed());
        }
        Ok(self.high_water_mark.unwrap_or(0))
    }

    fn has_stamp(&self, stamp: &Stamp) -> bool {
        self.stamps.get(&stamp.series).is_some_and(|known| *known >= Some(stamp.sequence))
    }

    fn is_current(&self) -> Result<bool> {
        let commit = |number| self.folder.at(&commit_name(number));
        Ok(commit(self.version.number).fingerprint()?.as_ref() == Some(&self.version.fingerprint)
            && commit(self.version.number + 1).length()?.is_none())
    }

    fn can_mark_rows(&self) -> bool {
        self.shared.settings.deletion_vectors && protocol::permits_vectors(&self.protocol, &self.metadata)
    }

    fn require_writable(&self, removes_rows: bool) -> Result<()> {
        protocol::require_writable(&self.protocol, &self.metadata)?;
        if removes_rows { protocol::require_removable_rows(&self.metadata) } else { Ok(()) }
    }

    fn commit(&mut self, commit: Commit) -> Result<()> {
        let data_change = !matches!(commit.operation, Operation::Compact);
        self.require_writable(data_change && !commit.remove.is_empty())?;
        let now = self.shared.clock.now();
        if matches!(commit.operation, Operation::Retype(_)) {
            // Another writer's checkpoint has typed statistics, which cannot be read once their column has another type.
            upkeep::checkpoint(self)?;
        }
        let mut actions = self.definition_actions(&commit)?;
        for file in &commit.remove {
            actions.push(Action::Remove(Remove {
                path: file.path.clone(),
                size: file.bytes,
                partition_values: BTreeMap::new(),
                deletion_timestamp: now,
                data_change,
                extended_file_metadata: true,
                deletion_vector: self.vectors.get(&file.path).cloned(),
            }));
        }
        for file in &commit.add {
            actions.push(Action::Add(Add::new(file, &self.statistics_of(file)?, None, data_change, now)));
        }
        let marked_rows: Vec<_> = commit.add_marked.iter().map(|(_, rows)| rows).collect();
        let vectors = vectors::write(&self.folder, self.shared.env.random.uuid(), &marked_rows)?;
        for ((file, _), vector) in commit.add_marked.iter().zip(vectors) {
            let statistics = statistics::with_marks(self.statistics_of(file)?, file);
            actions.push(Action::Add(Add::new(file, &statistics, Some(vector), data_change, now)));
        }
        if let Some(Stamp { series, sequence }) = &commit.stamp {
            actions.push(Action::Txn(Txn { app_id: self.application(series), version: sequence.0, last_updated: now }));
        }

        if let Some(mark) = commit.high_water_mark {
            actions.push(Action::Txn(Txn {
                app_id: HIGH_WATER_MARK.into(),
                version: mark.unsigned_abs(),
                last_updated: now,
            }));
        }
        self.write(operation_name(&commit.operation), actions)?;
        self.high_water_mark = commit.high_water_mark.or(self.high_water_mark);
        self.written_vectors.extend(commit.add_marked.into_iter().map(|(file, rows)| (file.path, rows)));
        self.stamps.extend(commit.stamp.map(|stamp| (stamp.series, Some(stamp.sequence))));
        Ok(())
    }

    fn declare_retention(&mut self) -> Result<()> {
        let retention = self.shared.settings.retention;
        let is_shared = Ledgers::REAL.include(&self.folder.name());
        let is_outdated =
            |name: &&str| protocol::is_outdated_retention(self.metadata.property(name), retention, is_shared);
        let outdated: Vec<_> = protocol::RETENTIONS.into_iter().filter(is_outdated).collect();
        if outdated.is_empty() {
            return Ok(());
        }
        self.require_writable(false)?;
        let mut metadata = self.metadata.clone();
        metadata.configuration.extend(outdated.into_iter().map(|name| (name.into(), protocol::interval(retention))));
        self.write("SET TBLPROPERTIES", vec![Action::Metadata(metadata)])
    }

    fn expire(&mut self, pending: &Pending<'_>, may_vacuum: bool) -> Result<()> {
        upkeep::checkpoint_if_due(self)?;
        if may_vacuum { upkeep::vacuum_if_due(self, pending) } else { Ok(()) }
    }

    fn forget_past(&mut self, pending: &Pending<'_>) -> Result<Vec<String>> {
        upkeep::forget_past(self, pending)
    }

    fn pinned(&self) -> Box<dyn Table> {
        Box::new(self.clone())
    }
}
