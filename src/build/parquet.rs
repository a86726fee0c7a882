//! How every Parquet file is written: in version 1 encodings and Snappy, which all destinations read.

use std::io::Write;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::DataType;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use super::key_sums::KeySums;
use crate::error::Result;
use crate::model::{KEY, ORDER_TOKEN, SYNCED_AT};

/// A writer holds one row group in memory, and so does a reader.
const ROW_GROUP_BYTES: usize = 16 << 20;
const SAMPLE_BYTES: usize = 16 << 10;

pub struct Writer<W: Write + Send> {
    file: ArrowWriter<W>,
    key_sums: KeySums,
}

impl<W: Write + Send> Writer<W> {
    /// Chooses each column's encoding from the file's first rows, and writes those rows.
    pub fn start(out: W, first: &RecordBatch) -> Result<Self> {
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_data_page_size_limit(256 << 10)
            // Without this, Spark refuses dates before 1582 as ambiguous. Ours are proleptic Gregorian, as Spark 3's are.
            .set_key_value_metadata(Some(vec![KeyValue::new("org.apache.spark.version".into(), "3.5.0".to_owned())]));
        for (field, array) in first.schema().fields().iter().zip(first.columns()) {
            let column = || field.name().as_str().into();
            let text = array.as_string_opt::<i32>();
            // Statistics leave out NaN, and readers then skip rows that hold it. Files are in key
            // order, so the range of other text rarely spares a reader anything, and it costs time.
            let unordered = text.is_some() && ![KEY, ORDER_TOKEN, "_id"].contains(&field.name().as_str());
            if unordered || matches!(field.data_type(), DataType::Float64 | DataType::Binary) {
                properties = properties.set_column_statistics_enabled(column(), EnabledStatistics::None);
            }
            if text.is_some_and(|text| is_noise(text.value_data())) {
                properties = properties.set_column_compression(column(), Compression::UNCOMPRESSED);
            }
            if field.name() == SYNCED_AT || text.is_some_and(|text| repeats(text.iter().flatten())) {
                properties = properties.set_column_dictionary_enabled(column(), true);
            }
        }
        let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
        let file = ArrowWriter::try_new_with_options(out, first.schema(), options)?;
        let mut writer = Writer { file, key_sums: KeySums::default() };
        writer.write(first)?;
        Ok(writer)
    }

    pub fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        self.key_sums.add(rows);
        self.file.write(rows)?;
        if self.file.memory_size() >= ROW_GROUP_BYTES {
            self.file.flush()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<W> {
        self.key_sums.into_entries().for_each(|entry| self.file.append_key_value_metadata(entry));
        Ok(self.file.into_inner()?)
    }
}

/// Whether a dictionary would pay for itself.
fn repeats<'a>(values: impl Iterator<Item = &'a str>) -> bool {
    let sample: Vec<_> = values.take(256).collect();
    2 * sample.iter().collect::<foldhash::HashSet<_>>().len() <= sample.len()
}

/// Whether compression would gain next to nothing, as for hashes and tokens.
fn is_noise(bytes: &[u8]) -> bool {
    bytes.get(..SAMPLE_BYTES).is_some_and(|sample| lz4_flex::block::compress(sample).len() > SAMPLE_BYTES / 20 * 19)
}
