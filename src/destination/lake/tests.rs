use std::collections::BTreeMap;

use fastrand::Rng;

use super::*;
use crate::build::Builder;
use crate::config::Config;
use crate::destination::plan::Load;
use crate::log::frame::{self, Record};
use crate::model::ids::Sequence;
use crate::model::limits::Limits;
use crate::model::row::Cell;
use crate::model::schema::Schema;
use crate::model::token::Token;

use crate::build::layout::Layout;
use crate::destination::plan::{Floors, Purge};
use crate::model::Bookkeeping;

const BOOKKEEPING: Bookkeeping =
    Bookkeeping { tombstone_details: true, synced_at: true, deleted: false, source: false };
const FORMATS: [&str; 4] = [
    "kind = 'delta'",
    "kind = 'delta', deletion_vectors = false",
    "kind = 'iceberg'",
    "kind = 'iceberg', format_version = 3",
];
const TABLE: &str = "things";
const EMPTY_DOCUMENT: &[u8] = &[5, 0, 0, 0, 0];

async fn new_lake(folder: &Path, format: &str) -> Lake {
    let text = format!(
        r#"
        source = {{ uri = "mongodb://localhost", collections = ["shop.*"] }}
        destinations.lake = {{ path = ".", {format} }}
        "#
    );
    let config = Config::parse(text.as_bytes(), &folder.join("t.toml"), &|_| None).unwrap();

    let context = Context { index_folder: Some(folder.join("index")), ..Context::without_state(&Env::system()) };
    let lake = match &config.destinations["lake"] {
        config::Destination::Delta(settings) => Lake::delta(settings, &context).await.unwrap(),
        config::Destination::Iceberg(settings) => Lake::iceberg(settings, &context).await.unwrap(),
        _ => unreachable!(),
    };
    let owner = Owner { source: "shop.things".into(), deployment: Default::default(), collection_uuid: String::new() };
    for role in Role::FIXED {
        lake.create(&Definition::new(role, TABLE, &owner, &role.fields(BOOKKEEPING, &[]))).await.unwrap();
    }
    lake
}

async fn merge(lake: &Lake, spool: &Path, records: &[Record<'_>], floor: Token) {
    let schema = &Schema::default();
    let builder = Builder {
        env: &lake.env,
        folder: spool,
        schema,
        layout: &Layout::new(schema, BOOKKEEPING, None),
        source: "",
        now: 1,
        history: true,
        limits: Limits::NONE,
        document_url: &str::to_owned,
        field_ids: &|role, fields| lake.field_ids(&role.table_name(TABLE), fields),
    };
    let files = builder.write(records.to_vec()).unwrap().sync().unwrap().files;
    for file in &files {
        lake.upload(TABLE, file, &spool.join(&file.name)).await.unwrap();
    }
    let stored = &Role::FIXED.map(|role| (role, role.fields(BOOKKEEPING, &[]))).into();
    let floors = Floors::Table(floor);
    let purges = vec![Purge { floors: floors.clone(), ..Purge::default() }];
    let steps = Load { files: files.iter().collect(), purges, ..Load::default() }.steps(stored);
    let stamp = Stamp { series: String::new(), sequence: Sequence::FIRST };
    lake.merge(&MergePlan { table: TABLE, in_files: stored, stored, bookkeeping: BOOKKEEPING, floors, steps, stamp })
        .await
        .unwrap();
    lake.tidy(TABLE, &Role::FIXED, &|_| false).await.unwrap();
}

async fn keys_and_tokens(lake: &Lake, role: Role) -> Vec<(String, Token)> {
    let mut rows = Vec::new();
    let mut collect = |cells: &[Cell<'_>]| {
        let [Cell::Bytes(key), Cell::Bytes(token)] = cells else { panic!("a bad row: {cells:?}") };
        rows.push((String::from_utf8_lossy(key).into_owned(), String::from_utf8_lossy(token).parse().unwrap()));
        Ok(true)
    };
    lake.scan(&role.table_name(TABLE), &Role::Tombstones.fields(Bookkeeping::default(), &[]), None, &mut collect)
        .await
        .unwrap();
    rows.sort();
    rows
}

#[tokio::test(flavor = "multi_thread")]
async fn batches_in_any_order_and_repeated_leave_each_keys_newest_change() {
    let keys: Vec<_> = (0..9).map(|key| format!("n:{key}")).collect();
    for seed in 0..12 {
        let mut rng = Rng::with_seed(seed);
        let change = |ordinal| {
            let (operation, document) = if rng.u8(..3) == 0 {
                (frame::Operation::Delete, &[][..])
            } else {
                (frame::Operation::Insert, EMPTY_DOCUMENT)
            };
            Record { token: Token { time: 1, ordinal }, operation, changed_at: 0, key: &keys[rng.usize(..9)], document }
        };
        let changes: Vec<_> = (1..=40).map(change).collect();
        let floor = Token { time: 1, ordinal: rng.u32(..35) };
        let mut batches: Vec<_> = changes.chunks(4).chain(changes.chunks(7).step_by(2)).collect();
        rng.shuffle(&mut batches);

        let folder = tempfile::tempdir().unwrap();
        let lake = new_lake(folder.path(), FORMATS[seed as usize % 4]).await;
        for (number, batch) in batches.iter().enumerate() {
            let floor = if number < batches.len() / 2 { Token::default() } else { floor };
            merge(&lake, &folder.path().join("spool"), batch, floor).await;
        }

        // What is read must come from the files.
        let lake = new_lake(folder.path(), FORMATS[seed as usize % 4]).await;
        let row = |change: &Record<'_>| (change.key.to_owned(), change.token);
        let newest: BTreeMap<_, _> = changes.iter().map(|change| (change.key, change)).collect();
        let live = newest.into_values().filter(|change| !change.document.is_empty() && change.token >= floor);
        assert_eq!(keys_and_tokens(&lake, Role::Current).await, live.map(row).collect::<Vec<_>>(), "seed {seed}");
        let mut history: Vec<_> = changes.iter().map(row).collect();
        history.sort();
        assert_eq!(keys_and_tokens(&lake, Role::History).await, history, "seed {seed}");
    }
}
