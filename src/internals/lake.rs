//! A Delta table of made-up orders, for the benchmarks of its search and its merge.

use std::path::{Path, PathBuf};

use bson::spec::BinarySubtype;
use bson::{Binary, RawBson, oid::ObjectId, rawdoc};
use tokio::runtime::Runtime;

use crate::build::Builder;
use crate::build::layout::Layout;
use crate::config::Config;
use crate::destination::plan::{Floors, Load, MergePlan, StoredColumns};
use crate::destination::{self, Among, Context, Definition, Destination, Stamp};
use crate::env::Env;
use crate::error::Result;
use crate::log::frame::{Operation, Record};
use crate::model::deployment::Owner;
use crate::model::ids::Sequence;
use crate::model::key::Keys;
use crate::model::limits::Limits;
use crate::model::raw::Doc;
use crate::model::schema::Schema;
use crate::model::token::Token;
use crate::model::{Bookkeeping, Kept, Role};

const TABLE: &str = "orders";
const ROLES: [Role; 2] = [Role::Tombstones, Role::Current];
const BOOKKEEPING: Bookkeeping =
    Bookkeeping { tombstone_details: false, synced_at: true, deleted: false, source: false };
/// As many as in a file of the reference workload's snapshot.
const FILE_ROWS: usize = 34_000;

#[derive(Debug, Clone, Copy)]
pub enum Id {
    ObjectId,
    Uuid,
}

pub struct Orders {
    runtime: Runtime,
    env: Env,
    lake: Box<dyn Destination>,
    spool: PathBuf,
    schema: Schema,
    stored: StoredColumns,
    id: Id,
    rows: usize,
    merges: Sequence,
    rng: fastrand::Rng,
}

/// The ids rise with the numbers. UUIDs are spread over all that there are.
fn order(id: Id, number: usize, of: usize) -> Vec<u8> {
    let id: RawBson = match id {
        Id::ObjectId => ObjectId::parse_str(format!("{number:024x}")).expect("24 hex digits").into(),
        Id::Uuid => {
            let step = u128::MAX / of as u128;
            let uuid = step * number as u128 + fastrand::Rng::with_seed(number as u64).u128(..step);
            Binary { subtype: BinarySubtype::Uuid, bytes: uuid.to_be_bytes().into() }.into()
        }
    };
    rawdoc! { "_id": id, "number": number as i64 }.into_bytes()
}

impl Orders {
    /// Loads the table as a snapshot does.
    pub fn new(folder: &Path, id: Id, rows: usize) -> Result<Orders> {
        let text = r#"
            source = { uri = "mongodb://localhost", collections = ["shop.*"] }
            destinations.lake = { kind = "delta", path = "lake" }
        "#;
        let config = Config::parse(text.as_bytes(), &folder.join("t.toml"), &|_| None)?;
        let (runtime, env) = (Runtime::new()?, Env::system());
        let context = Context { index_folder: Some(folder.join("index")), ..Context::without_state(&env) };
        let lake = runtime.block_on(destination::new(&config.destinations["lake"], &context))?;

        let schema = Schema::default().after([Doc(&order(id, 0, rows))].into_iter(), 10);
        let stored: StoredColumns = ROLES.map(|role| (role, role.fields(BOOKKEEPING, &schema.fields()))).into();
        let owner =
            Owner { source: "shop.orders".into(), deployment: Default::default(), collection_uuid: String::new() };
        for (role, fields) in &stored {
            runtime.block_on(lake.create(&Definition::new(*role, TABLE, &owner, fields)))?;
        }
        let (spool, rng) = (folder.join("spool"), fastrand::Rng::with_seed(1));
        let mut orders = Orders { runtime, env, lake, spool, schema, stored, id, rows, merges: Sequence::START, rng };
        for first in (0..rows).step_by(FILE_ROWS) {
            orders.load(first..rows.min(first + FILE_ROWS), Token::at(1000))?;
        }
        Ok(orders)
    }

    /// All that a lane does for one batch: it builds, uploads, inspects, merges and tidies.
    fn load(&mut self, numbers: impl Iterator<Item = usize>, token: Token) -> Result<()> {
        self.merges = self.merges.next();
        let documents: Vec<_> = numbers.map(|number| order(self.id, number, self.rows)).collect();
        let keys: Vec<_> = documents.iter().map(|document| Keys::default().of(Doc(document), &[]).to_owned()).collect();
        let records = keys.iter().zip(&documents).map(|(key, document)| Record {
            token,
            operation: Operation::Update,
            changed_at: 0,
            key,
            document,
        });
        let builder = Builder {
            env: &self.env,
            folder: &self.spool,
            schema: &self.schema,
            layout: &Layout::new(&self.schema, BOOKKEEPING, None),
            source: "",
            history: false,
            limits: Limits::NONE,
            now: self.merges.0.cast_signed(),
            document_url: &str::to_owned,
            field_ids: &|_, _| None,
        };
        let files = builder.write(records.collect())?.sync()?.files;
        let plan = MergePlan {
            table: TABLE,
            in_files: &self.stored,
            stored: &self.stored,
            bookkeeping: BOOKKEEPING,
            floors: Floors::default(),
            steps: Load { files: files.iter().collect(), ..Load::default() }.steps(&self.stored),
            stamp: Stamp { series: String::new(), sequence: self.merges },
        };
        self.runtime.block_on(async {
            for file in &files {
                self.lake.upload(TABLE, file, &self.spool.join(&file.name)).await?;
                self.env.disk.remove(&self.spool.join(&file.name))?;
            }
            self.lake.inspect(&ROLES.map(|role| role.table_name(TABLE)), Some("")).await?;
            self.lake.merge(&plan).await?;
            self.lake.tidy(TABLE, &ROLES, &|_| false).await.map(drop)
        })
    }

    pub fn update_at_random(&mut self, count: usize) -> Result<()> {
        let numbers: Vec<_> = (0..count).map(|_| self.rng.usize(..self.rows)).collect();
        self.load(numbers.into_iter(), Token { ordinal: self.merges.0 as u32, ..Token::at(2000) })
    }

    /// Reads every file's keys, as a search without the index does.
    pub fn probe(&self) -> Result<()> {
        let key = |number| format!("{}0", Keys::default().of(Doc(&order(self.id, number, self.rows)), &[]));
        let absent: Vec<_> = (0..self.rows).step_by(100).map(key).collect();
        self.runtime
            .block_on(self.lake.scan(TABLE, &[Kept::Key.field()], Some(Among::keys(&absent)), &mut |_| Ok(true)))
    }
}
