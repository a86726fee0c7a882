//! What `delta_kernel` does for us: it replays a table's log, and supplies the contents of its checkpoints.

use std::sync::{Arc, LazyLock, OnceLock};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use delta_kernel::engine::arrow_conversion::TryIntoArrow;
use delta_kernel::engine::arrow_data::ArrowEngineData;
use delta_kernel::schema::StructType;
use delta_kernel::{Engine, FilteredEngineData, KernelError, Snapshot, SnapshotRef};
use delta_kernel_default_engine::DefaultEngineBuilder;
use object_store::local::LocalFileSystem;
use parquet::arrow::ArrowWriter;

use super::actions::{Add, Metadata};
use super::protocol::UNDO_HINT;
use super::removals::NamedFiles;
use crate::destination::objects::{Storage, without_signatures};
use crate::error::{Error, Result, chain};

impl From<KernelError> for Error {
    fn from(mut error: KernelError) -> Self {
        while let KernelError::Backtraced { source, .. } = error {
            error = *source;
        }
        let cause = format!("cannot read the Delta log: {}", without_signatures(&chain(&error)));
        match error {
            KernelError::Unsupported(_) => Error::operator(cause).hint(UNDO_HINT),
            _ => Error::retry(cause),
        }
    }
}

/// An engine has a thread, so it starts only when it is needed, and local lakes share one.
pub struct Kernel {
    root: Storage,
    engine: OnceLock<Arc<dyn Engine>>,
}

impl Kernel {
    pub fn new(root: &Storage) -> Kernel {
        Kernel { root: root.clone(), engine: OnceLock::new() }
    }

    fn engine(&self) -> &dyn Engine {
        static LOCAL: LazyLock<Arc<dyn Engine>> =
            LazyLock::new(|| Arc::new(DefaultEngineBuilder::new(Arc::new(LocalFileSystem::new())).build()));
        let start = || -> Arc<dyn Engine> {
            match self.root.object_store() {
                Some(store) => Arc::new(DefaultEngineBuilder::new(store).build()),
                None => LOCAL.clone(),
            }
        };
        &**self.engine.get_or_init(start)
    }

    pub fn snapshot(&self, table: &Storage, version: u64) -> Result<SnapshotRef> {
        Ok(Snapshot::builder_for(table.url()?).at_version(version).build(self.engine())?)
    }

    /// The data files of one version.
    pub fn files(&self, snapshot: SnapshotRef) -> Result<Vec<Add>> {
        let unreadable = |_| Error::operator("the Delta log describes a file in a way that cannot be read");
        let mut files = Vec::new();
        for scanned in snapshot.scan_builder().build()?.scan_metadata(self.engine())? {
            let mut lines = arrow::json::LineDelimitedWriter::new(Vec::new());
            lines.write(&record_batch(scanned?.scan_files)?)?;
            lines.finish()?;
            for file in serde_json::Deserializer::from_slice(&lines.into_inner()).into_iter() {
                files.push(file.map_err(unreadable)?);
            }
        }
        Ok(files)
    }

    /// The version in an application's latest `txn` action.
    pub fn transaction(&self, snapshot: &Snapshot, application: &str) -> Result<Option<u64>> {
        Ok(snapshot.get_app_id_version(application, self.engine())?.map(i64::unsigned_abs))
    }

    /// A checkpoint's file, and its count of actions.
    pub fn checkpoint(&self, snapshot: SnapshotRef) -> Result<(Vec<u8>, usize)> {
        let mut writer = None;
        let mut actions = 0;
        let mut named = NamedFiles::default();
        for data in snapshot.create_checkpoint_writer(self.engine())?.checkpoint_data(self.engine())? {
            let batch = named.thin_out(&record_batch(data?)?)?;
            let writer = match &mut writer {
                Some(writer) => writer,
                None => writer.insert(ArrowWriter::try_new(Vec::new(), batch.schema(), None)?),
            };
            writer.write(&batch)?;
            actions += batch.num_rows();
        }
        Ok((writer.map(ArrowWriter::into_inner).transpose()?.unwrap_or_default(), actions))
    }
}

fn record_batch(data: FilteredEngineData) -> Result<RecordBatch> {
    Ok(ArrowEngineData::try_from_engine_data(data.apply_selection_vector()?)?.into())
}

pub fn arrow_schema(metadata: &Metadata) -> Result<SchemaRef> {
    let schema: StructType = serde_json::from_str(&metadata.schema_string)?;
    Ok(Arc::new((&schema).try_into_arrow()?))
}
