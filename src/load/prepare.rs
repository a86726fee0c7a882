//! Creates and changes a destination's tables, so that they fit the files about to be merged.

use std::sync::Arc;

use super::alteration::{Alteration, as_stored, loses_history};
use super::standing::registration;
use super::{Lane, publisher};
use crate::catalog::Shape;
use crate::destination::plan::StoredColumns;
use crate::destination::{Definition, Retype};
use crate::error::{Context, Result};
use crate::model::registration::Registration;
use crate::model::{Bookkeeping, DELETED_FLAG, Field, Role};

/// Makes the tables fit files with this bookkeeping and these `document` columns.
/// False if the lane must wait for a snapshot first.
pub async fn prepare(
    lane: &Arc<Lane>,
    shape: &Shape,
    in_files: Bookkeeping,
    document: &StoredColumns,
    stored: &mut StoredColumns,
) -> Result<bool> {
    let (json, configured) = (lane.target.profile.json, lane.table.bookkeeping(shape));
    let bookkeeping = Bookkeeping { deleted: configured.deleted || in_files.deleted, ..configured };
    let needed = |role: Role| role.fields(bookkeeping, &document[&role]);
    let alterations: Vec<_> = stored
        .iter()
        .map(|(role, existing)| (*role, Alteration::new(shape.schema.of(*role), json, needed(*role), existing)))
        .collect();
    // History comes first, so that its refusal leaves the current table as it is.
    for (role, alteration) in alterations.iter().rev() {
        if let Some(lossy) = alteration.retyped.iter().find(|change| !change.keep_values)
            && !may_empty(lane, shape, *role, &lossy.field).await?
        {
            return Ok(false);
        }
    }
    let missing: Vec<_> = lane.table.roles(shape).into_iter().filter(|role| !stored.contains_key(role)).collect();
    if !missing.is_empty() || alterations.iter().any(|(_, alteration)| !alteration.is_empty()) {
        record_columns(lane, shape).await?;
    }
    if alterations.iter().flat_map(|(_, alteration)| &alteration.added).any(|field| field.name == DELETED_FLAG) {
        lane.update_tables(|progress| progress.checkpoint.lacks_flags = true).await?;
        // A query that goes by the flag would miss rows meanwhile.
        publisher::publish_now(lane, shape).await?;
    }
    for (role, alteration) in alterations {
        alter(lane, shape, role, alteration, stored.entry(role).or_default()).await?;
    }
    create(lane, shape, missing.into_iter().map(|role| (role, needed(role))).collect(), stored).await?;
    Ok(true)
}

/// Creates the tables that are missing, for a destination that gives files a place only then.
pub async fn create_missing(
    lane: &Lane,
    shape: &Shape,
    document: &StoredColumns,
    stored: &mut StoredColumns,
) -> Result<()> {
    let missing = document.iter().filter(|(role, _)| !stored.contains_key(role));
    let wanted = missing.map(|(role, fields)| (*role, role.fields(lane.table.bookkeeping(shape), fields))).collect();
    record_columns(lane, shape).await?;
    create(lane, shape, wanted, stored).await
}

async fn create(lane: &Lane, shape: &Shape, wanted: StoredColumns, stored: &mut StoredColumns) -> Result<()> {
    for (role, fields) in wanted {
        let fields: Vec<_> = fields.into_iter().map(|field| as_stored(field, lane.target.profile.json)).collect();
        lane.target.destination.create(&definition(lane, role, shape, &fields)).await?;
        stored.insert(role, fields);
    }
    let created = stored.keys().copied().filter(|role| *role != Role::Tombstones).collect();
    lane.update_tables(|progress| progress.checkpoint.created = created).await
}

fn definition(lane: &Lane, role: Role, shape: &Shape, fields: &[Field]) -> Definition {
    let owner = lane.table_progress().checkpoint.owner.clone().expect("a merge follows an inspection");
    Definition::new(role, &shape.name, &owner, fields)
}

/// Puts the columns' names on record before any table has them, in case the state is lost.
async fn record_columns(lane: &Lane, shape: &Shape) -> Result<()> {
    let registry = &lane.target.registry;
    let row = registration(lane, shape)?;
    let fields = |row: &Registration| -> Vec<_> {
        row.columns.iter().map(|column| Field::new(&column.name, column.kind)).collect()
    };
    let is_on_record = registry.row(&shape.name, &row.source).await?.is_some_and(|known| {
        known.source == row.source && known.deployment == row.deployment && fields(&known) == fields(&row)
    });
    if is_on_record {
        return Ok(());
    }
    // The new columns of other tables that await a merge go along, which spares each of them a write.
    let awaits_merge = |lane: &Lane| lane.tenancy.is_some() || !lane.progress().batches.is_empty();
    let (mut rows, _) = publisher::publishable_rows(&lane.target, awaits_merge)?;
    rows.push(row);
    registry.publish(rows).await
}

async fn alter(
    lane: &Lane,
    shape: &Shape,
    role: Role,
    alteration: Alteration,
    existing: &mut Vec<Field>,
) -> Result<()> {
    let (destination, fail_points) = (&lane.target.destination, &lane.state.env.fail_points);
    let Alteration { added, retyped } = alteration;
    let name = role.table_name(&shape.name);
    if let Some(Retype { field: Field { name: column, kind }, .. }) = retyped.first() {
        let table = definition(lane, role, shape, existing);
        let outcome = fail_points.around_async(&["schema_change"], destination.retype(&table, &retyped)).await;
        outcome.doing(|| format!("the table {name} waits, since its column {column} cannot be changed to {kind}"))?;
    }
    for Retype { field: changed, .. } in retyped {
        existing.iter_mut().filter(|field| field.name == changed.name).for_each(|field| field.kind = changed.kind);
    }
    if !added.is_empty() {
        fail_points.around_async(&["schema_change"], destination.add_columns(&name, &added)).await?;
        existing.extend(added);
    }
    Ok(())
}

/// A column may lose its values only when a snapshot that refills it is still to be merged.
async fn may_empty(
    lane: &Arc<Lane>,
    shape: &Shape,
    role: Role,
    field @ Field { name: column, kind }: &Field,
) -> Result<bool> {
    let table = role.table_name(&shape.name);
    if role == Role::History {
        return Err(loses_history(&table, field));
    }
    tracing::warn!("the column {column} of {table} becomes {kind}, and is NULL until a new snapshot is merged");
    let mut will_refill = true;
    for lane in lane.siblings() {
        will_refill &= lane.update(|progress| progress.await_refill(&lane.span())).await?;
    }
    // Analysts must not take the table for whole meanwhile.
    publisher::publish_now(lane, shape).await?;
    // A tenant that must wait for its snapshot holds up no other.
    Ok(will_refill || lane.tenancy.is_some())
}
