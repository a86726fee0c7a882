//! Delta Lake as a format of the lake engine.
//!
//! The kernel replays the log and reconciles checkpoints. Commits are written
//! here, since it has no call to add a file with a deletion vector, to change a
//! column's type, or to commit without replaying the log again.

mod actions;
mod commits;
mod kernel;
mod metadata;
mod protocol;
mod removals;
mod statistics;
mod table;
mod upkeep;
mod vectors;

use std::sync::Arc;

use self::commits::LOG;
use self::kernel::Kernel;
use self::table::DeltaTable;
use super::format::{Format, Table};
use super::root::Root;
use crate::config;
use crate::destination::objects::Storage;
use crate::destination::{Context, Definition, Finding};
use crate::env::Env;
use crate::env::clock::SourceClock;
use crate::error::Result;

pub struct Delta(Arc<Shared>);

/// What all tables of one lake share.
struct Shared {
    settings: config::Delta,
    env: Env,
    clock: Arc<SourceClock>,
    root: Root,
    kernel: Kernel,
}

impl Delta {
    pub async fn new(settings: &config::Delta, context: &Context) -> Result<Delta> {
        let root = Root::new(&settings.path, settings.lake(), context).await?;
        Ok(Delta(Arc::new(Shared {
            settings: settings.clone(),
            env: context.env.clone(),
            clock: context.clock.clone(),
            kernel: Kernel::new(&root.folder),
            root,
        })))
    }
}

impl Format for Delta {
    fn is_local(&self) -> bool {
        self.0.root.folder.is_local()
    }

    fn open(&self) -> Result<()> {
        self.0.root.open()
    }

    fn folder(&self, name: &str) -> Result<Option<Storage>> {
        Ok(Some(self.0.root.folder.table(name)))
    }

    fn load(&self, name: &str) -> Result<Option<Box<dyn Table>>> {
        let folder = self.0.root.folder.table(name);
        let newest = commits::check_log(&folder)?;
        // A killed process may have left a commit or a folder unsynced, which a checkpoint is about to rely on.
        folder.at(LOG).sync(2)?;
        let Some(newest) = newest else { return Ok(None) };
        match DeltaTable::replay(self.0.clone(), folder.clone(), newest) {
            Ok(table) => Ok(Some(Box::new(table))),
            Err(error) => commits::check_checkpoint(&folder).and(Err(error)),
        }
    }

    fn create(&self, definition: &Definition) -> Result<Box<dyn Table>> {
        let folder = self.0.root.folder.table(&definition.name);
        folder.at(LOG).create_folder()?;
        Ok(Box::new(DeltaTable::create(self.0.clone(), folder, definition)?))
    }

    fn discard_metadata(&self, name: &str) -> Result<()> {
        let log = self.0.root.folder.table(name).at(LOG);
        let mut names: Vec<_> = log.list()?.into_iter().map(|entry| entry.name).collect();
        // Newest first, so that an interruption leaves an older table, which is noticed like a restore.
        names.sort_by(|a, b| b.cmp(a));
        log.delete(&names)?;
        log.sync(0)
    }

    fn check(&self) -> Vec<Finding> {
        self.0.root.check()
    }

    fn clear_rehearsal(&self, names: &[String]) -> Result<()> {
        self.0.root.clear_rehearsal(names)
    }
}
