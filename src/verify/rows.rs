//! Reads a lane's stored tables as digests.

use std::sync::Arc;

use super::digest::{self, Digest};
use crate::catalog::Shape;
use crate::destination::Among;
use crate::error::{Error, Result};
use crate::load::{Lane, inspect, salvage};
use crate::model::row::Cell;
use crate::model::token::{ClusterTime, Token};
use crate::model::{Field, KEY, Kept, ORDER_TOKEN, RESCUED, Role, SOURCE};

/// One stored row.
pub struct Stored<'a> {
    /// That of its document.
    pub root_key: &'a str,
    pub key: &'a str,
    /// `None` if no change could replace it.
    pub digest: Option<Digest>,
    pub is_marked: bool,
}

pub struct Rows {
    pub lane: Arc<Lane>,
    pub json: digest::Json,
    pub shape: Arc<Shape>,
    /// A later token came from no change.
    pub latest: ClusterTime,
}

impl Rows {
    pub fn children(&self) -> Vec<Role> {
        self.shape.schema.children().map(|child| child.role()).collect()
    }

    /// The source's rows in the table of this role: all of them, or those of the documents with these keys.
    pub async fn each(
        &self,
        role: Role,
        keys: Option<&[String]>,
        mut visit: impl FnMut(Stored<'_>) -> Result<()> + Send,
    ) -> Result<()> {
        let Some(stored) = inspect::columns_now(&self.lane, role).await? else { return Ok(()) };
        let find = |name: &str| stored.iter().find(|field| field.name == name).cloned();
        if [KEY, ORDER_TOKEN, RESCUED].into_iter().any(|name| find(name).is_none()) {
            return Err(
                Error::operator("the table has lost a bookkeeping column").hint("drop it, and it is rebuilt in full")
            );
        }
        let meant = digest::compared(self.shape.schema.of(role), role)
            .into_iter()
            .filter_map(|meant| Some((find(&meant.name)?, meant)));
        let (values, meant): (Vec<Field>, Vec<Field>) = meant.unzip();
        let is_shared = self.lane.table.is_shared();
        let wanted = [
            Some(Kept::Key),
            Some(Kept::Token),
            role.is_child().then_some(Kept::RootKey),
            Some(Kept::Deleted),
            is_shared.then_some(Kept::Source),
        ];
        let kept: Vec<_> = wanted.into_iter().flatten().filter(|kept| find(&kept.field().name).is_some()).collect();
        let fields: Vec<_> = kept.iter().map(|kept| kept.field()).chain(values.iter().cloned()).collect();

        let mut each = |cells: &[Cell<'_>]| {
            let cell = |wanted| kept.iter().position(|kept| *kept == wanted).map(|place| cells[place]);
            let (key, is_replaceable) =
                (cells[0].text(), cells[1].text().parse::<Token>().is_ok_and(|token| token.time <= self.latest));
            let held = values
                .iter()
                .zip(&meant)
                .zip(&cells[kept.len()..])
                .map(|((stored, meant), cell)| (meant, stored.kind, *cell));
            visit(Stored {
                root_key: &cell(Kept::RootKey).map_or(key.clone(), Cell::text),
                key: &key,
                digest: is_replaceable.then(|| digest::of(self.json, held)),
                is_marked: cell(Kept::Deleted) == Some(Cell::Boolean(true)),
            })?;
            Ok(true)
        };
        let source = [self.lane.source.namespace.to_string()];
        let among = match keys {
            Some(values) => Some(Among { column: role.document_key(), values }),
            None => is_shared.then_some(Among { column: SOURCE, values: &source }),
        };
        let table = role.table_name(&self.shape.name);
        let scanned = self.lane.target.destination.scan(&table, &fields, among, &mut each).await;
        scanned.map_err(|error| salvage::explain_damage(&self.lane, error))
    }
}
