//! Build: from log frames to files in the spool.
//!
//! A batch holds the last change of each key, sorted by key, and every change
//! if the table keeps history. Its files are durable before anything names them.

mod arrays;
pub mod batch;
pub mod key_sums;
pub mod layout;
mod lines;
pub mod parquet;
pub mod sightings;
mod sink;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};

use self::batch::{DataFile, Format};
use self::layout::Layout;
use self::sightings::Sightings;
use self::sink::{Facts, Sink};
use crate::env::Env;
use crate::env::disk::Disk;
use crate::error::Result;
use crate::log::frame::{Operation, Record};
use crate::model::key::{self, Keys};
use crate::model::limits::Limits;
use crate::model::raw::Value;
use crate::model::row::Row;
use crate::model::schema::Schema;
use crate::model::unnest::{ChildRow, ChildRows};
use crate::model::{Field, Millis, Role};

pub use self::arrays::{Arrays, arrow_type, cell_at, id_of, with_id};
pub use self::lines::write_line;
pub use self::sink::document_prefix;

/// The documents of a batch whose nested paths are noted.
const PATH_SAMPLE: usize = 20;

/// The ids of the columns in a role's files, where the destination goes by ids.
pub type FieldIds<'a> = dyn Fn(Role, &[Field]) -> Option<Vec<i32>> + 'a;

pub struct Builder<'a> {
    pub env: &'a Env,
    pub folder: &'a Path,
    pub schema: &'a Schema,
    /// That of `schema`.
    pub layout: &'a Layout,
    /// The collection, as `database.collection`.
    pub source: &'a str,
    pub history: bool,
    pub limits: Limits,
    /// The rows' `_skippr_synced_at`, unless the merge gives them a later one.
    pub now: Millis,
    /// Where a document file of this name will be once it is uploaded.
    pub document_url: &'a dyn Fn(&str) -> String,
    pub field_ids: &'a FieldIds<'a>,
}

#[derive(Default)]
pub struct Built {
    pub files: Vec<DataFile>,
    pub sightings: Sightings,
}

/// A batch whose files are whole, and not yet durable.
pub struct Written {
    disk: Disk,
    folder: PathBuf,
    built: Built,
}

impl Written {
    pub fn sync(self) -> Result<Built> {
        for file in &self.built.files {
            self.disk.sync(&self.folder.join(&file.name))?;
        }
        if !self.built.files.is_empty() {
            self.disk.sync(&self.folder)?;
        }
        Ok(self.built)
    }
}

/// A change, and which tables it goes to besides the history.
struct Kept<'a> {
    record: Record<'a>,
    role: Option<Role>,
}

impl Builder<'_> {
    pub fn write(&self, records: Vec<Record<'_>>) -> Result<Written> {
        self.env.disk.create_folder(self.folder)?;
        let mut files = Files { builder: self, sinks: BTreeMap::new(), built: Built::default(), document_url: None };
        let mut row = Row::new(self.schema, self.limits);
        let mut child_rows = ChildRows::new(self.schema, self.limits);
        let children: Vec<_> = self.schema.children().collect();
        let mut keys = Keys::default();
        for (number, Kept { record, role }) in self.keep(records).enumerate() {
            if number < PATH_SAMPLE {
                files.built.sightings.see_paths(record.doc());
            }
            let key = if self.layout.bookkeeping.source { keys.of_tenant(self.source, record.key) } else { record.key };
            let facts = Facts::of_document(&record, key, self.source, self.now);
            files.document_url = None;
            match record.operation {
                Operation::Delete => row.fill_element(Value::Document(record.doc())),
                _ => row.fill(record.doc()),
            }
            files.finish_row(&record, key, &mut row, "")?;
            for role in role.into_iter().chain(self.history.then_some(Role::History)) {
                files.push(role, &facts, &row)?;
            }
            if role == Some(Role::Current) {
                child_rows.each(record.doc(), key, |ChildRow { place, key, parent_key, row }| {
                    let child = children[place.child];
                    files.finish_row(&record, facts.root_key, row, &child.array)?;
                    files.push(child.role(), &Facts { key, parent_key, index: place.index, ..facts }, row)
                })?;
            }
        }
        files.finish()
    }

    /// The changes that go into some file, by key and newest first.
    fn keep<'r>(&self, mut records: Vec<Record<'r>>) -> impl Iterator<Item = Kept<'r>> {
        let same_key = |a: &str, b: &str| key::compare(a.as_bytes(), b.as_bytes()).is_eq();
        records.retain(Record::loads);
        // Stable and adaptive: a snapshot's frames are sorted runs already.
        records.sort_by(|a, b| key::compare(a.key.as_bytes(), b.key.as_bytes()).then(b.token.cmp(&a.token)));
        let mut previous: Option<Record<'_>> = None;
        // A row that is marked as deleted has the values of the newest upsert.
        let mut lacks_values = false;
        records.into_iter().filter_map(move |record| {
            let newer = previous.replace(record).filter(|newer| same_key(newer.key, record.key));
            let is_delete = record.operation == Operation::Delete;
            let role = match newer {
                Some(newer) if newer.token == record.token => return None,
                None if is_delete => Some(Role::Tombstones),
                None => Some(Role::Current),
                Some(_) => (lacks_values && !is_delete).then_some(Role::Current),
            };
            if let Some(role) = role {
                lacks_values = role == Role::Tombstones && self.layout.bookkeeping.deleted;
            }
            (role.is_some() || self.history).then_some(Kept { record, role })
        })
    }
}

/// One batch's files while they are being written.
struct Files<'a> {
    builder: &'a Builder<'a>,
    sinks: BTreeMap<(Role, Format), Sink>,
    built: Built,
    /// Of the present record, once one of its rows has been too large.
    document_url: Option<String>,
}

impl Files<'_> {
    /// Makes a row fit its destination, and counts what it has rescued. `array` is that of a child row.
    #[inline]
    fn finish_row(&mut self, record: &Record<'_>, root_key: &str, row: &mut Row, array: &str) -> Result<()> {
        if row.is_too_large() {
            if self.document_url.is_none() {
                let file = sink::write_document(
                    self.builder.env,
                    self.builder.folder,
                    record,
                    key::hashed(self.builder.source, root_key),
                )?;
                self.document_url = Some((self.builder.document_url)(&file.name));
                self.built.files.push(file);
            }
            row.point_to(self.document_url.as_deref().unwrap_or_default());
        }
        for name in row.rescued_names() {
            let separator = if array.is_empty() { "" } else { "." };
            self.built.sightings.count_rescued(&format!("{array}{separator}{name}"), 1);
        }
        Ok(())
    }

    #[inline]
    fn push(&mut self, role: Role, facts: &Facts<'_>, row: &Row) -> Result<()> {
        let Builder { env, folder, schema, layout, field_ids, .. } = self.builder;
        let format = if row.has_long_json() { Format::JsonLines } else { Format::Parquet };
        let sink = match self.sinks.entry((role, format)) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(vacant) => {
                let document = layout.document_fields(schema, role).expect("the layout is the schema's");
                vacant.insert(Sink::create(env, folder, role, format, layout.bookkeeping, &document, field_ids)?)
            }
        };
        match role {
            Role::Tombstones => {
                sink.push(facts, row.rescued(), row.cells().skip(schema.id_column().unwrap_or(usize::MAX)))
            }
            _ => sink.push(facts, row.rescued(), row.cells()),
        }
    }

    fn finish(mut self) -> Result<Written> {
        let Builder { env, folder, layout, source, now, .. } = self.builder;
        for sink in self.sinks.into_values() {
            let source = layout.bookkeeping.source.then(|| source.to_string());
            self.built.files.push(DataFile {
                source,
                synced_at: layout.bookkeeping.synced_at.then_some(*now),
                ..sink.finish()?
            });
        }
        Ok(Written { disk: env.disk.clone(), folder: folder.to_path_buf(), built: self.built })
    }
}
