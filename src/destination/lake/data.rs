//! Reads and rewrites a table's Parquet files, one row group at a time.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray, new_null_array};
use arrow::compute::{CastOptions, cast_with_options, filter_record_batch};
use arrow::datatypes::Field;
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef, TimeUnit};
use parquet::DecodeResult;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::arrow::push_decoder::ParquetPushDecoderBuilder;
use parquet::basic::Type;
use parquet::errors::ParquetError;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataPushDecoder};
use parquet::schema::types::{SchemaDescriptor, TypePtr};
use roaring::RoaringTreemap;

use super::field_ids::FieldIds;
use super::format::File;
use crate::build::batch::Bounds;
use crate::build::id_of;
use crate::build::key_sums::KeySums;
use crate::build::parquet::Writer;
use crate::destination::objects::Storage;
use crate::error::{Error, Result};
use crate::model::{KEY, ORDER_TOKEN};

/// Decoded bytes in one record batch, roughly.
const BATCH_BYTES: i64 = 1 << 20;
const FOOTER_GUESS_BYTES: u64 = 16 << 10;

/// Parquet's own message could quote a value.
fn unreadable(table: &Storage, name: &str) -> Error {
    table.damage(name, "cannot be read as Parquet")
}

pub fn footer(table: &Storage, name: &str, bytes: u64) -> Result<ParquetMetaData> {
    let unreadable = |_: ParquetError| unreadable(table, name);
    let decoder = ParquetMetaDataPushDecoder::try_new(bytes).map_err(unreadable)?;
    let mut decoder = decoder.with_page_index_policy(PageIndexPolicy::Skip);
    let mut ranges: Vec<_> = std::iter::once(bytes.saturating_sub(FOOTER_GUESS_BYTES)..bytes).collect();
    loop {
        let buffers = table.at(name).read(&ranges)?;
        decoder.push_ranges(ranges, buffers).map_err(unreadable)?;
        match decoder.try_decode().map_err(unreadable)? {
            DecodeResult::NeedsData(needed) => ranges = needed,
            DecodeResult::Data(metadata) => return Ok(metadata),
            DecodeResult::Finished => return Err(Error::retry("a Parquet file has no footer")),
        }
    }
}

/// Reads the text and binary columns that have a dictionary as views into it.
/// A value that thousands of rows share is then not copied for each of them at once.
fn with_views(metadata: Arc<ParquetMetaData>) -> Result<ArrowReaderMetadata, ParquetError> {
    let plain = ArrowReaderMetadata::try_new(metadata.clone(), ArrowReaderOptions::new())?;
    let chunks = metadata.row_groups().iter().flat_map(|group| group.columns());
    let with_dictionary: foldhash::HashSet<_> = chunks
        .filter(|chunk| chunk.dictionary_page_offset().is_some())
        .map(|chunk| chunk.column_descr().name())
        .collect();
    let columns = metadata.file_metadata().schema_descr().columns().iter();
    let in_int96: Vec<_> =
        columns.filter(|column| column.physical_type() == Type::INT96).map(|column| column.name()).collect();
    let as_view = |field: &FieldRef| {
        let kind = match field.data_type() {
            DataType::Utf8 if with_dictionary.contains(field.name().as_str()) => DataType::Utf8View,
            DataType::Binary if with_dictionary.contains(field.name().as_str()) => DataType::BinaryView,
            // Spark's INT96 reaches beyond the years that nanoseconds can.
            DataType::Timestamp(TimeUnit::Nanosecond, zone) if in_int96.contains(&field.name().as_str()) => {
                DataType::Timestamp(TimeUnit::Microsecond, zone.clone())
            }
            _ => return field.clone(),
        };
        Arc::new(field.as_ref().clone().with_data_type(kind))
    };
    let schema = Schema::new(plain.schema().fields().iter().map(as_view).collect::<Vec<_>>());
    ArrowReaderMetadata::try_new(metadata, ArrowReaderOptions::new().with_schema(Arc::new(schema)))
}

/// Cuts a batch into parts that are small even once their views are copied.
fn parts(batch: &RecordBatch) -> Vec<RecordBatch> {
    let views = |array: &ArrayRef| {
        let text = array.as_string_view_opt().map(|text| text.views().clone());
        text.or_else(|| Some(array.as_binary_view_opt()?.views().clone()))
    };
    let columns: Vec<_> = batch.columns().iter().filter_map(views).collect();
    let (mut parts, mut start, mut bytes) = (Vec::new(), 0, 0);
    for row in 0..batch.num_rows() {
        // A view's low 32 bits are its value's length.
        bytes += columns.iter().map(|views| i64::from(views[row] as u32)).sum::<i64>();
        if bytes >= BATCH_BYTES || row + 1 == batch.num_rows() {
            parts.push(batch.slice(start, row + 1 - start));
            start = row + 1;
            bytes = 0;
        }
    }
    parts
}

/// Shows `visit` a file's rows in `schema`, with each batch's first row number, until it returns false.
/// Columns that the file lacks are NULL. Returns the file's row count.
///
/// An altered key or token fails it only at the end, so `visit` must do nothing that lasts.
pub fn read(
    table: &Storage,
    file: &File,
    schema: &SchemaRef,
    mut visit: impl FnMut(u64, RecordBatch) -> Result<bool>,
) -> Result<u64> {
    let name = file.name();
    let unreadable = |_: ParquetError| unreadable(table, &name);
    let metadata = Arc::new(footer(table, &name, file.bytes)?);
    let layout = metadata.file_metadata().schema_descr_ptr();
    let (roots, names): (Vec<_>, Vec<_>) = wanted_roots(&layout, schema).into_iter().unzip();
    let mask = ProjectionMask::roots(&layout, roots);
    let row_bytes = metadata.row_groups().iter().map(|group| {
        let chunks = group.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
        chunks
            .map(|(_, chunk)| chunk.uncompressed_size().max(chunk.unencoded_byte_array_data_bytes().unwrap_or(0)))
            .sum::<i64>()
            / group.num_rows().max(1)
    });
    let batch_rows = (BATCH_BYTES / row_bytes.max().unwrap_or(1).max(1)).clamp(1, 8192) as usize;
    let rows = metadata.file_metadata().num_rows() as u64;
    let mut decoder = ParquetPushDecoderBuilder::new_with_metadata(with_views(metadata.clone()).map_err(unreadable)?)
        .with_projection(mask)
        .with_batch_size(batch_rows)
        .build()
        .map_err(unreadable)?;
    let (mut first_row, mut key_sums) = (0, KeySums::default());
    loop {
        match decoder.try_decode().map_err(unreadable)? {
            DecodeResult::NeedsData(ranges) => {
                let buffers = table.at(&name).read(&ranges)?;
                decoder.push_ranges(ranges, buffers).map_err(unreadable)?;
            }
            DecodeResult::Data(batch) => {
                for part in parts(&batch) {
                    let conformed = conform_as(&part, &names, schema)?;
                    key_sums.add(&conformed);
                    if !visit(first_row, conformed)? {
                        return Ok(rows);
                    }
                    first_row += part.num_rows() as u64;
                }
            }
            DecodeResult::Finished => break,
        }
    }
    // Another writer may copy our footer's entries to a file of other rows.
    let footer = metadata.file_metadata().key_value_metadata().filter(|_| File::is_ours(&file.path));
    if footer.is_some_and(|footer| key_sums.contradict(footer)) {
        return Err(table.damage(&name, "has keys or order tokens that fail their checksum"));
    }
    Ok(rows)
}

/// The file's columns that `schema` has, each with its name there. Where both have ids, those decide.
fn wanted_roots<'s>(layout: &SchemaDescriptor, schema: &'s Schema) -> Vec<(usize, &'s str)> {
    let by_id: foldhash::HashMap<_, _> =
        schema.fields().iter().filter_map(|field| Some((id_of(field)?, field))).collect();
    let by_name: foldhash::HashMap<_, _> = schema.fields().iter().map(|field| (field.name().as_str(), field)).collect();
    let wanted = |(place, root): (usize, &TypePtr)| {
        let root = root.get_basic_info();
        let field = if root.has_id() && !by_id.is_empty() { by_id.get(&root.id()) } else { by_name.get(root.name()) };
        Some((place, field?.name().as_str()))
    };
    layout.root_schema().get_fields().iter().enumerate().filter_map(wanted).collect()
}

/// Whether a file's columns all have the ids that its table gives them.
pub fn has_ids(table: &Storage, file: &File, ids: &FieldIds) -> Result<bool> {
    let footer = footer(table, &file.name(), file.bytes)?;
    let mut roots =
        footer.file_metadata().schema_descr().root_schema().get_fields().iter().map(|root| root.get_basic_info());
    Ok(roots.all(|root| root.has_id() && ids.of(root.name()) == Some(root.id())))
}

/// For reading a file by its columns' names.
pub fn without_ids(schema: &Schema) -> SchemaRef {
    let plain = |field: &FieldRef| Field::new(field.name(), field.data_type().clone(), field.is_nullable());
    Arc::new(Schema::new(schema.fields().iter().map(plain).collect::<Vec<_>>()))
}

pub fn conform(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let names: Vec<_> = batch.schema_ref().fields().iter().map(|field| field.name().as_str()).collect();
    conform_as(batch, &names, schema)
}

/// `names` are those of the batch's columns in `schema`.
fn conform_as(batch: &RecordBatch, names: &[&str], schema: &SchemaRef) -> Result<RecordBatch> {
    let present: foldhash::HashMap<_, _> = names.iter().copied().zip(batch.columns()).collect();
    let column = |field: &FieldRef| -> Result<ArrayRef> {
        let Some(array) = present.get(field.name().as_str()) else {
            return Ok(new_null_array(field.data_type(), batch.num_rows()));
        };
        // Arrow's own message would quote the value.
        cast_with_options(array, field.data_type(), &CastOptions { safe: false, ..Default::default() }).map_err(|_| {
            Error::operator(format!("a value of the column {} cannot be read as {}", field.name(), field.data_type()))
        })
    };
    Ok(RecordBatch::try_new(schema.clone(), schema.fields().iter().map(column).collect::<Result<_>>()?)?)
}

/// The rows of a batch that `deleted` does not list.
pub fn live(first_row: u64, batch: RecordBatch, deleted: &RoaringTreemap) -> Result<RecordBatch> {
    if deleted.is_empty() {
        return Ok(batch);
    }
    let keep = BooleanArray::from_iter((first_row..).take(batch.num_rows()).map(|row| Some(!deleted.contains(row))));
    Ok(filter_record_batch(&batch, &keep)?)
}

pub fn text_column<'a>(batch: &'a RecordBatch, name: &str) -> Option<&'a StringArray> {
    batch.column_by_name(name)?.as_string_opt()
}

/// A new data file. It exists only if it gets rows.
pub struct Output<'a> {
    table: &'a Storage,
    writer: Option<Writer<tempfile::NamedTempFile>>,
    rows: u64,
    bounds: Option<Bounds>,
    /// Some row's key or token is not one of ours.
    unbounded: bool,
}

impl<'a> Output<'a> {
    pub fn new(table: &'a Storage) -> Self {
        Output { table, writer: None, rows: 0, bounds: None, unbounded: false }
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        self.rows += batch.num_rows() as u64;
        for (key, token) in text_column(batch, KEY)
            .zip(text_column(batch, ORDER_TOKEN))
            .into_iter()
            .flat_map(|(keys, tokens)| keys.iter().zip(tokens))
        {
            match key.zip(token.and_then(|token| token.parse().ok())) {
                Some((key, token)) => self.bounds.get_or_insert_with(|| Bounds::of(key, token)).include(key, token),
                None => self.unbounded = true,
            }
        }
        match &mut self.writer {
            Some(writer) => writer.write(batch),
            None => Writer::start(self.table.scratch_file()?, batch).map(|writer| self.writer = Some(writer)),
        }
    }

    pub fn finish(self) -> Result<Option<File>> {
        let Some(writer) = self.writer else { return Ok(None) };
        let scratch = writer.finish()?;
        self.table.env.disk.sync(scratch.path())?;
        let path = format!("part-{}.parquet", self.table.env.random.name());
        self.table.at(&path).upload(scratch.path())?;
        let bounds = self.bounds.filter(|_| !self.unbounded);
        Ok(Some(File::new(path, scratch.as_file().metadata()?.len(), self.rows, bounds)))
    }
}

/// One file with the live rows of `sources`. Columns outside `kept` become NULL.
pub fn rewrite(
    table: &Storage,
    sources: &[(File, RoaringTreemap)],
    kept: &SchemaRef,
    schema: &SchemaRef,
) -> Result<Option<File>> {
    let mut output = Output::new(table);
    for (file, deleted) in sources {
        read(table, file, kept, |first_row, batch| {
            output.write(&conform(&live(first_row, batch, deleted)?, schema)?).map(|()| true)
        })?;
    }
    output.finish()
}
