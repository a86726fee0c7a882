//! Which `remove` actions a checkpoint keeps.
//!
//! They are there to keep another engine's `VACUUM` from a file that a recent version uses. A commit of scattered
//! updates has one for each data file that it marks rows in, though those all stay, and their vectors share a file.
//! So only the newest action that names a file is kept, and a checkpoint grows with the files, not with the actions.

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch, StructArray};
use arrow::compute::filter_record_batch;

use crate::error::Result;

/// The data and vector files that a checkpoint's actions have named so far.
#[derive(Default)]
pub struct NamedFiles(foldhash::HashSet<String>);

impl NamedFiles {
    /// Takes the actions newest first, and leaves out each `remove` that names no further file.
    pub fn thin_out(&mut self, actions: &RecordBatch) -> Result<RecordBatch> {
        let [adds, removes] = ["add", "remove"].map(|kind| actions.column_by_name(kind)?.as_struct_opt());
        let rows = 0..actions.num_rows();
        for row in rows.clone() {
            self.note(adds, row);
        }
        let is_kept: BooleanArray = rows.map(|row| Some(self.note(removes, row).unwrap_or(true))).collect();
        Ok(filter_record_batch(actions, &is_kept)?)
    }

    /// Whether this row's action is the first to name one of its files. `None` if it is of another kind.
    fn note(&mut self, actions: Option<&StructArray>, row: usize) -> Option<bool> {
        let actions = actions?;
        let data_file = text(actions, "path", row)?;
        let vectors = actions.column_by_name("deletionVector").and_then(|vectors| vectors.as_struct_opt());
        let vector_file = vectors.and_then(|vectors| text(vectors, "pathOrInlineDv", row));
        let known = self.0.len();
        self.0.extend([data_file].into_iter().chain(vector_file).map(String::from));
        Some(self.0.len() > known)
    }
}

fn text<'a>(parent: &'a StructArray, field: &str, row: usize) -> Option<&'a str> {
    let values = parent.column_by_name(field)?.as_string_opt::<i32>()?;
    (parent.is_valid(row) && values.is_valid(row)).then(|| values.value(row))
}
