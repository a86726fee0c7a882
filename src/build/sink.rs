//! One spool file while it is being written.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use super::arrays::Arrays;
use super::batch::{Bounds, DataFile, Format};
use super::{FieldIds, lines, parquet};
use crate::env::Env;
use crate::error::Result;
use crate::log::frame::{Operation, Record};
use crate::model::key::Hashed;
use crate::model::limits::Limits;
use crate::model::raw::Value;
use crate::model::row::Cell;
use crate::model::token::Token;
use crate::model::{Bookkeeping, Kept, Millis};
use crate::model::{Field, Role, json};

/// A new file that knows its length and checksum.
struct Output {
    name: String,
    file: BufWriter<File>,
    bytes: u64,
    checksum: crc32fast::Hasher,
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.checksum.update(&bytes[..written]);
        self.bytes += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Output {
    fn create(env: &Env, folder: &Path, start: &str, format: Format) -> Result<Output> {
        let extension = if format == Format::Parquet { "parquet" } else { "json" };
        let name = format!("{start}-{}.{extension}", env.random.name());
        Ok(Output {
            file: BufWriter::with_capacity(64 << 10, env.disk.create(&folder.join(&name))?),
            name,
            bytes: 0,
            checksum: Default::default(),
        })
    }

    fn finish(mut self, role: Role, format: Format, rows: u64, bounds: Bounds) -> Result<DataFile> {
        self.flush()?;
        Ok(DataFile {
            name: self.name,
            role,
            format,
            rows,
            bytes: self.bytes,
            crc32: self.checksum.finalize(),
            bounds,
            source: None,
            synced_at: None,
        })
    }
}

/// The names of a document's own files begin with this and their order token, so that an erasure finds them.
pub fn document_prefix(hashed: Hashed) -> String {
    format!("document-{}-", hex::encode(hashed))
}

pub fn write_document(env: &Env, folder: &Path, record: &Record<'_>, hashed: Hashed) -> Result<DataFile> {
    let mut text = Vec::new();
    json::Writer { out: &mut text, limits: &Limits::NONE }.canonical(Value::Document(record.doc()));
    let mut output =
        Output::create(env, folder, &format!("{}{}", document_prefix(hashed), record.token), Format::Document)?;
    output.write_all(&text)?;
    output.finish(Role::Current, Format::Document, 0, Bounds::of(record.key, record.token))
}

/// What a row's bookkeeping columns say.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub key: &'a str,
    pub parent_key: &'a str,
    pub index: usize,
    pub root_key: &'a str,
    pub token: Token,
    pub changed_at: Millis,
    pub operation: Operation,
    pub source: &'a str,
    pub synced_at: Millis,
}

impl<'a> Facts<'a> {
    pub fn of_document(
        &Record { token, operation, changed_at, .. }: &Record<'_>,
        key: &'a str,
        source: &'a str,
        synced_at: Millis,
    ) -> Self {
        Facts { key, parent_key: "", index: 0, root_key: key, token, changed_at, operation, source, synced_at }
    }
}

pub struct Sink {
    role: Role,
    format: Format,
    kept: Vec<Kept>,
    fields: Vec<Field>,
    rows: u64,
    bounds: Option<Bounds>,
    arrays: Arrays,
    /// Handed to `parquet` with the first rows.
    output: Option<Output>,
    parquet: Option<parquet::Writer<Output>>,
}

impl Sink {
    pub fn create(
        env: &Env,
        folder: &Path,
        role: Role,
        format: Format,
        bookkeeping: Bookkeeping,
        document: &[Field],
        field_ids: &FieldIds<'_>,
    ) -> Result<Sink> {
        let fields = &role.fields(bookkeeping, document);
        let output = Some(Output::create(env, folder, "part", format)?);
        Ok(Sink {
            role,
            format,
            kept: role.kept(bookkeeping),
            fields: fields.to_vec(),
            rows: 0,
            bounds: None,
            arrays: field_ids(role, fields).iter().fold(Arrays::new(fields), |arrays, ids| arrays.with_ids(ids)),
            output,
            parquet: None,
        })
    }

    /// Takes as many of the document's `cells` as it has columns for.
    #[inline]
    pub fn push<'a>(
        &mut self,
        facts: &Facts<'_>,
        rescued: Cell<'_>,
        cells: impl Iterator<Item = Cell<'a>>,
    ) -> Result<()> {
        self.rows += 1;
        self.bounds.get_or_insert_with(|| Bounds::of(facts.key, facts.token)).include(facts.key, facts.token);
        let token = facts.token.digits();
        let bookkeeping = self.kept.iter().map(|column| match column {
            Kept::Key => Cell::Bytes(facts.key.as_bytes()),
            Kept::Token => Cell::Bytes(&token),
            Kept::ChangedAt => Cell::Integer(facts.changed_at.saturating_mul(1000)),
            Kept::Rescued => rescued,
            Kept::Operation => Cell::Bytes(facts.operation.name().as_bytes()),
            Kept::ParentKey => Cell::Bytes(facts.parent_key.as_bytes()),
            Kept::RootKey => Cell::Bytes(facts.root_key.as_bytes()),
            Kept::Index => Cell::Integer(facts.index as i64),
            Kept::Source => Cell::Bytes(facts.source.as_bytes()),
            Kept::Deleted => Cell::Boolean(false),
            Kept::SyncedAt => Cell::Integer(facts.synced_at.saturating_mul(1000)),
        });
        #[expect(clippy::map_identity, reason = "it shortens the cells' lifetime to that of `token`")]
        let cells = bookkeeping.chain(cells.map(|cell| -> Cell<'_> { cell }));
        if let (Format::JsonLines, Some(output)) = (self.format, &mut self.output) {
            let mut line = Vec::new();
            lines::write_line(&mut line, self.fields.iter().map(|field| field.kind).zip(cells));
            return Ok(output.write_all(&line)?);
        }
        self.arrays.push(cells);
        if self.arrays.is_full() { self.encode() } else { Ok(()) }
    }

    fn encode(&mut self) -> Result<()> {
        let rows = self.arrays.take()?;
        match self.output.take() {
            Some(output) => self.parquet = Some(parquet::Writer::start(output, &rows)?),
            None => self.parquet.iter_mut().try_for_each(|writer| writer.write(&rows))?,
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<DataFile> {
        if self.format == Format::Parquet {
            self.encode()?;
        }
        let output = self.parquet.map(parquet::Writer::finish).transpose()?.or(self.output);
        let (output, bounds) = output.zip(self.bounds).expect("a sink is created for a row");
        output.finish(self.role, self.format, self.rows, bounds)
    }
}
