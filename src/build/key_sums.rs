//! Checksums, in a Parquet file's footer, of the columns that decide which rows a change replaces.
//!
//! Parquet may decode an altered key without an error. A merge would then miss its row, and an index would remember that.

use arrow::array::{AsArray, RecordBatch};
use parquet::file::metadata::KeyValue;

use crate::model::{KEY, ORDER_TOKEN, ROOT_KEY};

const COLUMNS: [&str; 3] = [KEY, ROOT_KEY, ORDER_TOKEN];

/// For each of those columns that has been seen, the CRC-32 of its values, end to end.
#[derive(Default)]
pub struct KeySums([Option<crc32fast::Hasher>; COLUMNS.len()]);

impl KeySums {
    pub fn add(&mut self, rows: &RecordBatch) {
        for (column, sum) in COLUMNS.iter().zip(&mut self.0) {
            let Some(text) = rows.column_by_name(column).and_then(|array| array.as_string_opt::<i32>()) else {
                continue;
            };
            let offsets = text.value_offsets();
            let (start, end) = (offsets[0] as usize, offsets[offsets.len() - 1] as usize);
            sum.get_or_insert_default().update(&text.value_data()[start..end]);
        }
    }

    pub fn into_entries(self) -> impl Iterator<Item = KeyValue> {
        COLUMNS.into_iter().zip(self.0).filter_map(|(column, sum)| {
            Some(KeyValue::new(format!("tailwater.crc32.{column}"), format!("{:08x}", sum?.finalize())))
        })
    }

    /// For sums over all of a file's rows. The files of early releases have none to contradict.
    pub fn contradict(self, footer: &[KeyValue]) -> bool {
        self.into_entries().any(|read| footer.iter().any(|stored| stored.key == read.key && stored.value != read.value))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, StringArray};

    use super::*;

    fn rows(column: &str, values: &[&str]) -> RecordBatch {
        RecordBatch::try_from_iter([(column, Arc::new(StringArray::from(values.to_vec())) as ArrayRef)]).unwrap()
    }

    fn sums(batches: &[RecordBatch]) -> KeySums {
        let mut sums = KeySums::default();
        batches.iter().for_each(|batch| sums.add(batch));
        sums
    }

    #[test]
    fn only_other_values_contradict_a_footer_however_the_rows_are_cut() {
        for column in COLUMNS {
            let written = rows(column, &["a", "bc", "d"]);
            let footer: Vec<_> = sums(std::slice::from_ref(&written)).into_entries().collect();
            let altered = || sums(&[rows(column, &["a", "bz", "d"])]);

            assert!(!sums(&[written.slice(0, 1), written.slice(1, 2)]).contradict(&footer));
            assert!(!sums(&[rows("note", &["x"])]).contradict(&footer));
            assert!(altered().contradict(&footer));
            assert!(!altered().contradict(&[]));
        }
    }
}
