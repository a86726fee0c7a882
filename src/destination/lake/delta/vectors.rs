//! Deletion vectors: which rows of a data file no longer count.
//!
//! One commit's vectors share a file. The kernel frames them. They are decoded here,
//! since it would fetch that whole file for each, and its errors would not tell damage from an outage.

use bytes::Bytes;
use delta_kernel::KernelResult;
use delta_kernel::actions::deletion_vector_writer::{DeletionVector, StreamingDeletionVectorWriter};
use roaring::RoaringTreemap;
use uuid::Uuid;

use super::actions::{Vector, VectorStorage};
use crate::destination::lake::format::File;
use crate::destination::objects::Storage;
use crate::env::disk::IfExists;
use crate::error::Result;

const PORTABLE_MAGIC: [u8; 4] = 1_681_511_377u32.to_le_bytes();
const UUID_CHARACTERS: usize = 20;

fn name_of(id: Uuid) -> String {
    format!("deletion_vector_{id}.bin")
}

/// The file that holds a vector, relative to the table. `None` if it is inline, or outside the table.
pub fn file_name(table: &Storage, vector: &Vector) -> Option<String> {
    let text = &vector.path_or_inline_dv;
    match vector.storage_type {
        VectorStorage::ByUuid => {
            let (prefix, id) = text.split_at_checked(text.len().checked_sub(UUID_CHARACTERS)?)?;
            let name = name_of(Uuid::from_slice(&z85::decode(id).ok()?).ok()?);
            Some(if prefix.is_empty() { name } else { format!("{prefix}/{name}") })
        }
        VectorStorage::ByPath => table.relative(text),
        VectorStorage::Inline => None,
    }
}

pub fn read(table: &Storage, file: &File, vector: &Vector) -> Result<RoaringTreemap> {
    let name = file_name(table, vector);
    let unreadable = || match &name {
        Some(name) => table.damage(name, "cannot be read"),
        None => table.damage(&file.name(), "has a deletion vector that cannot be read"),
    };
    let bytes = match &name {
        Some(name) => {
            let stored = table.at(name).read(&[vector.stored_range()])?.concat();
            let (bytes, checksum) = stored.split_last_chunk().ok_or_else(unreadable)?;
            (crc32fast::hash(bytes) == u32::from_be_bytes(*checksum)).then(|| bytes.to_vec())
        }
        None => z85::decode(&vector.path_or_inline_dv).ok().filter(|_| vector.storage_type == VectorStorage::Inline),
    };
    bytes
        .and_then(|bytes| RoaringTreemap::deserialize_from(bytes.strip_prefix(&PORTABLE_MAGIC)?).ok())
        .ok_or_else(unreadable)
}

struct Rows<'a>(&'a RoaringTreemap);

impl<'a> DeletionVector for Rows<'a> {
    type IndexIterator = roaring::treemap::Iter<'a>;

    fn into_iter(self) -> Self::IndexIterator {
        self.0.iter()
    }

    fn cardinality(&self) -> u64 {
        self.0.len()
    }

    /// The kernel would build the set again, row by row, for each commit that adds one row to it.
    fn serialize(self) -> KernelResult<Bytes> {
        let mut bytes = Vec::with_capacity(self.0.serialized_size());
        self.0.serialize_into(&mut bytes).expect("a Vec takes any write");
        Ok(bytes.into())
    }
}

/// Durably writes a vector for each set of rows, into the file with this id.
pub fn write(table: &Storage, id: Uuid, row_sets: &[&RoaringTreemap]) -> Result<Vec<Vector>> {
    let mut contents = Vec::new();
    let mut writer = StreamingDeletionVectorWriter::new(&mut contents);
    let mut vectors = Vec::new();
    for rows in row_sets {
        let written = writer.write_deletion_vector(Rows(rows))?;
        vectors.push(Vector {
            storage_type: VectorStorage::ByUuid,
            path_or_inline_dv: z85::encode(id.as_bytes()),
            offset: Some(written.offset.unsigned_abs()),
            size_in_bytes: written.size_in_bytes.unsigned_abs(),
            cardinality: rows.len(),
        });
    }
    writer.finalize()?;
    if !vectors.is_empty() {
        table.at(&name_of(id)).write(contents, IfExists::Replace)?;
    }
    Ok(vectors)
}
