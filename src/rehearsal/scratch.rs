//! One of a rehearsal's tables. It is loaded with the builder and the merge plan of a lane.

use tempfile::TempDir;

use super::change::{Change, TIME, token};
use super::expectation::{Expectation, Summary};
use crate::build::Builder;
use crate::build::layout::Layout;
use crate::destination::plan::{Floors, Load, MergePlan, Purge, StoredColumns};
use crate::destination::{self, Definition, Destination, Ledgers, Profile, Stamp};
use crate::env::Env;
use crate::error::{Error, Result};
use crate::load::alteration::{Alteration, as_stored};
use crate::model::deployment::Deployment;
use crate::model::ids::Sequence;
use crate::model::projection::Projection;
use crate::model::raw::Doc;
use crate::model::registration::{Ledger, Registration};
use crate::model::row::Cell;
use crate::model::schema::Schema;
use crate::model::{Bookkeeping, Field, Kept, Millis, Role};
use crate::verify::digest;

const SERIES: &str = "rehearsal";
const SOURCE: &str = "tailwater.rehearsal";
const PLAIN: Bookkeeping = Bookkeeping { tombstone_details: true, synced_at: true, deleted: false, source: false };

pub struct Scratch<'a> {
    env: &'a Env,
    destination: &'a dyn Destination,
    profile: Profile,
    spool: TempDir,
    /// No collection's table can have its prefix.
    table: &'static str,
    bookkeeping: Bookkeeping,
    schema: Schema,
    /// In a shared table, the source of the next changes.
    pub tenant: Option<&'static str>,
    is_sweep_due: bool,
    merges: Sequence,
    expectation: Expectation,
}

fn wrong(cause: String) -> Error {
    Error::operator(cause).hint("do not rely on this destination; please report this, with the service's version")
}

impl<'a> Scratch<'a> {
    pub fn plain(env: &'a Env, destination: &'a dyn Destination) -> Result<Self> {
        Ok(Scratch {
            env,
            destination,
            profile: destination.profile(),
            spool: tempfile::tempdir()?,
            table: "_skippr_rehearsal",
            bookkeeping: PLAIN,
            schema: Schema::default(),
            tenant: None,
            is_sweep_due: false,
            merges: Sequence::START,
            expectation: Expectation::default(),
        })
    }

    /// A shared table with soft deletes, and a child table for `items`.
    pub fn shared(env: &'a Env, destination: &'a dyn Destination) -> Result<Self> {
        let mut scratch = Scratch {
            table: "_skippr_rehearsal_shared",
            bookkeeping: Bookkeeping { deleted: true, source: true, ..PLAIN },
            tenant: Some(SOURCE),
            ..Scratch::plain(env, destination)?
        };
        let projection = Projection { unnest: vec!["items".into()], ..Projection::default() };
        scratch.schema.configure(&projection).expect("it names no column");
        scratch.schema.add_child("items".into(), "_skippr_rehearsal_items".parse().expect("a short name"));
        scratch.expectation.has_soft_deletes = true;
        scratch.expectation.floors = Floors::new(scratch.tenant, Default::default());
        Ok(scratch)
    }

    /// All that it can come to have, with its ledger.
    pub fn table_names(&self) -> Vec<String> {
        let roles = Role::FIXED.into_iter().chain(self.children());
        roles.map(|role| role.table_name(self.table)).chain([self.ledger().name.to_owned()]).collect()
    }

    /// Makes tables that fit these changes, and loads none of them.
    pub async fn create(&mut self, changes: &[Change]) -> Result<()> {
        self.destination.create(&Definition::registry(self.ledger())).await?;
        self.prepare(changes).await?;
        self.destination.publish(self.ledger(), &[self.registration(None)], &[self.table.to_owned()]).await
    }

    /// The next load sweeps.
    pub fn raise_floor(&mut self, order: u32) {
        self.expectation.floors.raise(&Floors::new(self.tenant, token(order)));
        self.is_sweep_due = true;
    }

    pub fn keep_history(&mut self) {
        self.expectation.history.get_or_insert_default();
    }

    fn ledger(&self) -> Ledger {
        if self.tenant.is_some() { Ledgers::REHEARSAL.sources } else { Ledgers::REHEARSAL.tables }
    }

    fn children(&self) -> impl Iterator<Item = Role> {
        self.schema.children().map(|child| child.role())
    }

    fn roles(&self) -> Vec<Role> {
        let has = |role: &Role| *role != Role::History || self.expectation.history.is_some();
        Role::FIXED.into_iter().filter(has).chain(self.children()).collect()
    }

    fn layout(&self) -> Layout {
        Layout::new(&self.schema, self.bookkeeping, None)
    }

    fn in_files(&self, role: Role) -> Vec<Field> {
        let document = self.layout().document_fields(&self.schema, role).expect("the layout is the schema's");
        role.fields(self.bookkeeping, &document)
    }

    fn registration(&self, synced_through: Option<Millis>) -> Registration {
        Registration {
            table_name: self.table.into(),
            source: SOURCE.into(),
            synced_through,
            floor: self.expectation.floors.of(Some(SOURCE)),
            columns: self.schema.published(),
            deployment: Deployment(SERIES.into()),
            collection_uuid: String::new(),
        }
    }

    /// Lets the schema see these changes, and makes the tables fit it.
    async fn prepare(&mut self, changes: &[Change]) -> Result<StoredColumns> {
        self.schema = self.schema.after(changes.iter().map(|change| Doc(&change.document)), usize::MAX);
        let (roles, owner, json) = (self.roles(), self.registration(None).owner(), self.profile.json);
        let names: Vec<_> = roles.iter().map(|role| role.table_name(self.table)).collect();
        let mut stored = StoredColumns::new();
        for (role, found) in roles.into_iter().zip(self.destination.inspect(&names, None).await?) {
            let wanted: Vec<_> = self.in_files(role).into_iter().map(|field| as_stored(field, json)).collect();
            match found {
                Some(found) => {
                    let alteration = Alteration::new(self.schema.of(role), json, self.in_files(role), &found.fields);
                    self.alter(&Definition::new(role, self.table, &owner, &found.fields), alteration).await?;
                }
                None => self.destination.create(&Definition::new(role, self.table, &owner, &wanted)).await?,
            }
            stored.insert(role, wanted);
        }
        Ok(stored)
    }

    async fn alter(&self, table: &Definition, Alteration { added, retyped }: Alteration) -> Result<()> {
        if !retyped.is_empty() {
            self.destination.retype(table, &retyped).await?;
        }
        if !added.is_empty() {
            self.destination.add_columns(&table.name, &added).await?;
        }
        Ok(())
    }

    pub async fn load(&mut self, changes: &[Change]) -> Result<()> {
        let stored = self.prepare(changes).await?;
        let builder = Builder {
            env: self.env,
            folder: self.spool.path(),
            schema: &self.schema,
            layout: &self.layout(),
            source: self.tenant.unwrap_or(SOURCE),
            history: self.expectation.history.is_some(),
            limits: self.profile.limits,
            // A clock that stands still must not keep `_skippr_synced_at` from rising.
            now: TIME,
            document_url: &|name| self.destination.document_url(name),
            field_ids: &|role, fields| self.destination.field_ids(&role.table_name(self.table), fields),
        };
        let files = builder.write(changes.iter().map(Change::record).collect())?.sync()?.files;
        for file in &files {
            self.destination.upload(self.table, file, &self.spool.path().join(&file.name)).await?;
        }

        let (floors, sweeps) = (self.expectation.floors.clone(), std::mem::take(&mut self.is_sweep_due));
        let purge = Purge { floors: floors.clone(), marks: self.bookkeeping.deleted, ..Purge::default() };
        let load = Load {
            files: files.iter().collect(),
            purges: Vec::from_iter(sweeps.then_some(purge)),
            prune_below: (sweeps && self.tenant.is_none()).then(|| floors.highest()),
            lacks_flags: false,
        };
        self.merges = self.merges.next();
        let plan = MergePlan {
            table: self.table,
            in_files: &self.roles().into_iter().map(|role| (role, self.in_files(role))).collect(),
            stored: &stored,
            bookkeeping: self.bookkeeping,
            floors,
            steps: load.steps(&stored),
            stamp: Stamp { series: SERIES.into(), sequence: self.merges },
        };
        self.destination.merge(&plan).await?;
        self.destination.tidy(self.table, &self.roles(), &|_| false).await?;
        changes.iter().for_each(|change| self.expectation.add(self.tenant, change));
        Ok(())
    }

    /// The change's row, and no other, is then above all that the table has held.
    pub async fn load_above_watermark(&mut self, change: Change) -> Result<()> {
        let watermark = self.read(Role::Current).await?.into_iter().map(|(_, synced_at)| synced_at).max().flatten();
        self.load(std::slice::from_ref(&change)).await?;
        let rows = self.read(Role::Current).await?;
        let newer = rows.iter().filter(|(_, synced_at)| *synced_at > watermark);
        match newer.map(|(row, _)| &row.key).eq([&change.key]) {
            true => Ok(()),
            false => Err(wrong(format!("_skippr_synced_at does not single out the changed row of {}", self.table))),
        }
    }

    pub async fn publish(&self) -> Result<()> {
        let (ledger, row) = (self.ledger(), self.registration(Some(TIME)));
        self.destination.publish(ledger, std::slice::from_ref(&row), &[]).await?;
        match destination::registrations(self.destination, ledger).await? == Some(vec![row]) {
            true => Ok(()),
            false => Err(wrong(format!("{} does not hold the row that was written", ledger.name))),
        }
    }

    /// The table has its owner, and the stamp of the last merge.
    pub async fn compare_marks(&self) -> Result<()> {
        self.destination.doubt(self.table);
        let found =
            self.destination.inspect(&[self.table.to_owned()], Some(SERIES)).await?.pop().flatten().unwrap_or_default();
        match (found.owner, found.merged) == (Some(self.registration(None).owner()), Some(self.merges)) {
            true => Ok(()),
            false => Err(wrong(format!("{} has lost its owner or its stamp", self.table))),
        }
    }

    /// Those of the table, and of its children.
    pub async fn compare_rows(&self) -> Result<()> {
        for role in [Role::Current].into_iter().chain(self.children()) {
            self.compare(role).await?;
        }
        Ok(())
    }

    pub async fn compare(&self, role: Role) -> Result<()> {
        let table = role.table_name(self.table);
        let mut expected = self.expectation.rows(role, &self.schema, self.profile.limits)?;
        for (row, _) in self.read(role).await? {
            let Some(place) = expected.iter().position(|wanted| *wanted == row) else {
                return Err(wrong(format!("{table} has a wrong or extra row for the key {}", row.key)));
            };
            expected.swap_remove(place);
        }
        expected.first().map_or(Ok(()), |row| Err(wrong(format!("{table} lacks a row for the key {}", row.key))))
    }

    /// Each row, with its `_skippr_synced_at`.
    async fn read(&self, role: Role) -> Result<Vec<(Summary, Option<i64>)>> {
        let flag = role.kept(self.bookkeeping).into_iter().filter(|kept| *kept == Kept::Deleted);
        let kept: Vec<_> = [Kept::Key, Kept::Token, Kept::SyncedAt].into_iter().chain(flag).map(Kept::field).collect();
        let compared = digest::compared(self.schema.of(role), role);
        let held = compared.iter().map(|field| as_stored(field.clone(), self.profile.json));
        let fields: Vec<_> = kept.iter().cloned().chain(held).collect();
        let mut rows = Vec::new();
        let mut collect = |cells: &[Cell<'_>]| {
            let (bookkeeping, values) = cells.split_at(kept.len());
            let row = Summary {
                key: bookkeeping[0].text().into(),
                token: bookkeeping[1].text().into(),
                is_marked: bookkeeping.get(3) == Some(&Cell::Boolean(true)),
                values: digest::of(
                    digest::Json::Parsed,
                    compared.iter().zip(values).map(|(field, cell)| (field, field.kind, *cell)),
                ),
            };
            rows.push((row, if let Cell::Integer(micros) = bookkeeping[2] { Some(micros) } else { None }));
            Ok(true)
        };
        self.destination.scan(&role.table_name(self.table), &fields, None, &mut collect).await?;
        Ok(rows)
    }
}
