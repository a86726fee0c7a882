//! The folders in which built files wait for their upload.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Lane;
use super::progress::Progress;
use crate::build::batch::DataFile;
use crate::env::disk::{Disk, unless_missing};
use crate::error::Error;
use crate::model::ids::TableId;
use crate::state::State;

/// One lane's folder.
pub struct Spool {
    disk: Disk,
    root: PathBuf,
    pub folder: PathBuf,
    is_durable: AtomicBool,
}

fn root(state: &State) -> PathBuf {
    state.config.state_dir.join("spool")
}

impl Spool {
    pub fn new(state: &State, destination: &str, table: TableId) -> Spool {
        Spool {
            disk: state.env.disk.clone(),
            root: root(state),
            folder: root(state).join(destination).join(table.to_string()),
            is_durable: false.into(),
        }
    }

    pub fn path(&self, file: &DataFile) -> PathBuf {
        self.folder.join(&file.name)
    }

    /// Makes the folder durable, up to its entry in the state folder.
    pub fn create(&self) -> io::Result<()> {
        if !self.is_durable.load(Ordering::Relaxed) {
            self.disk.create_folder(&self.folder)?;
            let depth = self.folder.ancestors().take_while(|folder| folder.starts_with(&self.root)).count();
            self.disk.sync_upwards(&self.folder, depth)?;
            self.is_durable.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    pub fn unwritable(&self, error: impl Into<Error>) -> Error {
        error.into().context(format!("cannot write to {}", self.folder.display()))
    }

    /// Removes the files that no batch names. Only the build stage may, since only it adds any.
    pub fn clear(&self, progress: &Progress) -> io::Result<()> {
        let is_named =
            |path: &Path| progress.spooled().flat_map(|batch| &batch.files).any(|file| path.ends_with(&file.name));
        self.disk.list(&self.folder)?.iter().filter(|path| !is_named(path)).try_for_each(|path| self.disk.remove(path))
    }

    pub fn is_intact(&self, file: &DataFile) -> io::Result<bool> {
        let Some(mut input) = unless_missing(File::open(self.path(file)))? else { return Ok(false) };
        let mut checksum = crc32fast::Hasher::new();
        let mut buffer = vec![0; (file.bytes as usize).clamp(1, 256 << 10)];
        loop {
            match input.read(&mut buffer)? {
                0 => return Ok(checksum.finalize() == file.crc32),
                length => checksum.update(&buffer[..length]),
            }
        }
    }
}

/// Frees what interrupted builds left, and the folders of destinations and tables that have left the configuration.
pub fn clear_all(state: &State, lanes: &[Arc<Lane>]) {
    let disk = &state.env.disk;
    let list = |folder: &Path| disk.list(folder).unwrap_or_default();
    for folder in list(&root(state)).iter().flat_map(|destination| list(destination)) {
        let cleared = match lanes.iter().find(|lane| lane.spool.folder == folder) {
            Some(lane) => lane.spool.clear(&lane.progress()),
            None => disk.remove_folder(&folder),
        };
        if let Err(error) = cleared {
            tracing::warn!("cannot clear {}: {error}", folder.display());
        }
    }
}
