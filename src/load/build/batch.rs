//! Builds one batch: reads its frames, and writes its files to the spool.

use std::sync::{Arc, OnceLock};

use tokio::sync::OwnedSemaphorePermit;

use super::schema::{self, Turn};
use crate::build::batch::Batch;
use crate::build::layout::Layout;
use crate::build::sightings::Sightings;
use crate::build::{Builder, Written};
use crate::catalog::Shape;
use crate::env::Instant;
use crate::error::Result;
use crate::load::Lane;
use crate::load::planner::Cut;
use crate::log::Entry;
use crate::log::frame::{Marker, Record, Unpacked};
use crate::model::schema::{Evolution, Schema};
use crate::model::token::Token;
use crate::telemetry::metrics;

/// A batch that is to be built.
pub struct Order {
    pub cut: Cut,
    /// It has the newest frame that the log had.
    pub ends_log: bool,
    /// See [`crate::load::planner::BuildStep::Build`].
    pub expects_more: bool,
}

pub struct Built {
    pub batch: Batch,
    pub sightings: Sightings,
    pub ends_log: bool,
    pub started: Instant,
}

/// `None` if its frames have just been trimmed away, or the batch before it has come to nothing.
pub async fn build(lane: Arc<Lane>, order: Order, turn: Turn, memory: OwnedSemaphorePermit) -> Result<Option<Built>> {
    let (cpu, entries, started) = (&lane.state.env.cpu, &order.cut.entries, Instant::now());
    let frames: Vec<_> = entries.iter().map(|_| OnceLock::new()).collect();

    // Most batches leave the schema as it is, and they find that out side by side.
    let seen = lane.table.shape().expect("the table has been named");
    let Some((records, after)) = cpu.block(|| read(&lane, entries, &frames, &seen.schema))? else { return Ok(None) };
    let unchanged = Some(&seen.schema).filter(|schema| **schema == after);
    let Some(shape) = turn.take(schema::evolve(&lane, &records, unchanged)).await? else { return Ok(None) };

    let layout = Layout::new(&shape.schema, lane.table.bookkeeping(&shape), lane.table.options.into.clone());
    let written = cpu.block(|| write(&lane, &shape, &layout, records));
    drop((frames, memory));
    let built = cpu.block(|| written?.sync()).map_err(|error| lane.spool.unwritable(error))?;
    report_rescued(&lane, &built.sightings);

    let batch = Batch {
        layout,
        files: built.files,
        more_coming: order.expects_more || !order.ends_log,
        ..describe(&lane, entries)?
    };
    Ok(Some(Built { batch, sightings: built.sightings, ends_log: order.ends_log, started }))
}

/// Fills `frames`. Returns their records, and what `schema` is after those. `None` if one has been trimmed.
fn read<'f>(
    lane: &Lane,
    entries: &[Entry],
    frames: &'f [OnceLock<Unpacked>],
    schema: &Schema,
) -> Result<Option<(Vec<Record<'f>>, Schema)>> {
    let mut evolution = Evolution::new(schema, lane.state.config.max_columns);
    let mut runs = Vec::new();
    for (entry, place) in entries.iter().zip(frames) {
        let Some(frame) = lane.state.log.read(lane.source.id, entry.sequence)? else { return Ok(None) };
        // At once, while the processor's cache has the frame.
        let records: Vec<_> = place.get_or_init(|| frame).records().collect::<Result<_>>()?;
        records.iter().for_each(|record| evolution.see(record.doc()));
        runs.push(records);
    }
    // A snapshot's frames are sorted runs of several ranges. In the order of their first keys they need no sorting.
    runs.sort_by_key(|run| run.first().map(|record| record.key));
    Ok(Some((runs.concat(), evolution.finish())))
}

fn write(lane: &Lane, shape: &Shape, layout: &Layout, records: Vec<Record<'_>>) -> Result<Written> {
    let env = &lane.state.env;
    let builder = Builder {
        env,
        folder: &lane.spool.folder,
        schema: &shape.schema,
        layout,
        source: lane.source.namespace.as_str(),
        now: lane.state.log.clock().now(),
        history: lane.table.options.history,
        limits: lane.target.profile.limits,
        document_url: &|name| lane.target.destination.document_url(name),
        field_ids: &|role, fields| lane.target.destination.field_ids(&role.table_name(&shape.name), fields),
    };
    env.fail_points.around("spool_write", || builder.write(records))
}

/// All of a batch that its frames' entries tell.
fn describe(lane: &Lane, entries: &[Entry]) -> Result<Batch> {
    let (oldest, newest) = (entries[0], entries[entries.len() - 1]);
    let markers = || entries.iter().filter_map(|entry| entry.marker);
    let is_beginning = |marker: &Marker| matches!(marker, Marker::SnapshotBegan(_));
    Ok(Batch {
        source: lane.source.id,
        first: oldest.sequence,
        last: newest.sequence,
        begins: markers().filter(is_beginning).map(Marker::token).max().max(refill_after(lane, &newest)?),
        completes: markers().filter(|marker| !is_beginning(marker)).map(Marker::token).max(),
        floor: newest.marker.and_then(Marker::floor),
        through_before: oldest.through_before,
        built_at: lane.state.env.clock.steady(),
        ..Batch::default()
    })
}

/// The snapshot for which this frame empties the table. Their markers are logged together.
fn refill_after(lane: &Lane, entry: &Entry) -> Result<Option<Token>> {
    let Some(floor) = entry.marker.and_then(Marker::floor) else { return Ok(None) };
    Ok(match lane.state.log.entry(lane.source.id, entry.sequence.next())?.and_then(|next| next.marker) {
        Some(Marker::SnapshotBegan(token)) if token.just_below() == floor => Some(token),
        _ => None,
    })
}

fn report_rescued(lane: &Lane, sightings: &Sightings) {
    let namespace = &lane.source.namespace;
    if !sightings.rescued.is_empty() {
        metrics::RESCUED.add([&lane.target.name, namespace.as_str()], sightings.rescued.values().sum());
    }
    for field in sightings.rescued.keys().filter(|field| lane.source.first_warning(&format!("rescued {field}"))) {
        tracing::warn!("{namespace}: a value of the field {field:?} fits no column, and is kept in _skippr_rescued");
    }
}
