//! The commands that read a collection's documents.

use bson::{Binary, Bson, Document, doc, spec::BinarySubtype};

use super::client::{Client, CursorOptions, raw, raw_with};
use crate::error::Result;
use crate::model::namespace::Namespace;
use crate::model::number::Number;
use crate::model::raw::{ARRAY_TAG, DOCUMENT_TAG, Element, Value, write_document, write_header};
use crate::model::token::timestamp;
use crate::source::request::{Query, Reading};
use crate::source::{Blob, Cursor};

const SCAN_BATCH_DOCUMENTS: u32 = 4000;

pub async fn query(client: &Client, is_sharded: bool, reading: &Reading, query: Query<'_>) -> Result<Cursor> {
    let or_all = |filter: Option<&Document>| filter.cloned().unwrap_or_default();
    let scan = |options| find(client, reading, options, SCAN_BATCH_DOCUMENTS, |_| {});
    match query {
        // One more than can match, so that the first reply also closes the cursor.
        Query::Ids(ids) => find(client, reading, doc! {}, ids.len() as u32 + 1, |out| write_id_filter(out, ids)).await,
        Query::Range { from, before, filter, batch_documents } => {
            let mut options = doc! { "hint": { "_id": 1 }, "filter": or_all(filter) };
            if is_sharded {
                options.insert("sort", doc! { "_id": 1 });
            }
            find(client, reading, options, batch_documents, |out| write_bounds(out, from, before)).await
        }
        Query::MaxKey { filter } => {
            scan(doc! { "filter": { "$and": [{ "_id": Bson::MaxKey }, or_all(filter)] } }).await
        }
        Query::Sample { size, filter } => {
            let pipeline = vec![doc! { "$sample": { "size": i64::from(size) } }, doc! { "$match": or_all(filter) }];
            aggregate(client, &reading.namespace, pipeline).await
        }
        Query::Paths { paths, filter } => {
            let roots = paths.iter().filter_map(|path| path.split('.').next()).chain(["_id"]);
            let projection: Document = roots.map(|field| (field.to_owned(), 1.into())).collect();
            scan(doc! { "projection": projection, "filter": or_all(filter) }).await
        }
    }
}

/// A `find` with these options. `append` adds those that are already BSON.
pub async fn find(
    client: &Client,
    reading: &Reading,
    options: Document,
    batch_documents: u32,
    append: impl FnOnce(&mut Vec<u8>),
) -> Result<Cursor> {
    let mut command = doc! {
        "find": reading.namespace.collection(),
        "collectionUUID": Binary { subtype: BinarySubtype::Uuid, bytes: reading.identity.uuid.0.clone() },
        "readConcern": { "level": "majority", "afterClusterTime": timestamp(reading.after) },
        "batchSize": i64::from(batch_documents),
    };
    command.extend(options);
    let options = CursorOptions { batch_documents: Some(batch_documents), ..CursorOptions::default() };
    client.cursor(reading.namespace.database(), raw_with(&command, append)?, options).await
}

async fn aggregate(client: &Client, namespace: &Namespace, pipeline: Vec<Document>) -> Result<Cursor> {
    let command = doc! { "aggregate": namespace.collection(), "pipeline": pipeline, "cursor": {} };
    client.cursor(namespace.database(), raw(&command)?, CursorOptions::default()).await
}

/// The server sorts a lookup's ids, which is a seventh of its work unless they are in order already.
/// This is its order for ids that are all integers, all text, all ObjectIds or all UUIDs.
fn index_order<'a>(id: &Element<'a>) -> (i64, &'a [u8]) {
    match id.value {
        Value::Int32(integer) => (integer.into(), &[]),
        Value::Int64(integer) => (integer, &[]),
        Value::String(text) => (0, text),
        _ => (0, id.bytes),
    }
}

/// `filter: {_id: {$in: […]}}`
fn write_id_filter(out: &mut Vec<u8>, ids: &[Element<'_>]) {
    let mut ids: Vec<_> = ids.iter().collect();
    ids.sort_by_cached_key(|id| index_order(id));
    write_header(out, DOCUMENT_TAG, b"filter");
    write_document(out, |out| {
        write_header(out, DOCUMENT_TAG, b"_id");
        write_document(out, |out| {
            write_header(out, ARRAY_TAG, b"$in");
            write_document(out, |out| {
                for (index, id) in ids.iter().enumerate() {
                    id.write_as(out, itoa::Buffer::new().format(index).as_bytes());
                }
            });
        });
    });
}

fn write_bounds(out: &mut Vec<u8>, from: Option<&Blob>, before: Option<&Blob>) {
    for (name, bound) in [(b"min", from), (b"max", before)] {
        if let Some(bound) = bound {
            write_header(out, DOCUMENT_TAG, name);
            out.extend_from_slice(&bound.0);
        }
    }
}

pub async fn sample_ids(client: &Client, namespace: &Namespace, count: usize) -> Result<Vec<(Blob, u64)>> {
    let pipeline = vec![
        doc! { "$sample": { "size": count as i64 } },
        doc! { "$group": { "_id": "$_id", "bytes": { "$max": { "$bsonSize": "$$ROOT" } } } },
        doc! { "$sort": { "_id": 1 } },
    ];
    let mut cursor = aggregate(client, namespace, pipeline).await?;
    let mut samples = Vec::new();
    while let Some(batch) = cursor.next().await? {
        samples.extend(batch.documents().filter_map(|doc| {
            Some((Blob(doc.element("_id")?.alone()), Number::of(doc.get("bytes")?)?.to_bigint()? as u64))
        }));
    }
    Ok(samples)
}

#[cfg(test)]
mod tests {
    use bson::oid::ObjectId;

    use super::*;
    use crate::model::raw::Doc;

    #[test]
    fn a_lookup_lists_its_ids_in_the_order_of_the_index() {
        let object_id = |first, last| ObjectId::from_bytes([first, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, last]).into();
        let cases: [[Bson; 3]; 3] = [
            [(-1).into(), 2i64.into(), 256.into()],
            ["ab".into(), "abc".into(), "b".into()],
            [object_id(0, 1), object_id(0, 2), object_id(200, 0)],
        ];
        for in_order in cases {
            let keys = [2, 0, 1].map(|place| doc! { "_id": &in_order[place] }.to_vec().unwrap());
            let ids = keys.each_ref().map(|key| Doc(key).element("_id").unwrap());
            let mut command = Vec::new();
            write_document(&mut command, |out| write_id_filter(out, &ids));
            assert_eq!(command, doc! { "filter": { "_id": { "$in": in_order.to_vec() } } }.to_vec().unwrap());
        }
    }
}
