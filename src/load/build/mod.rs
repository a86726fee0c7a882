//! The build stage: cuts the next batches from the log, has them built side by side, and records them in order.

mod batch;
mod schema;

use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::batch::{Built, Order};
use self::schema::{Turn, Turns};
use super::driver::resume_panic;
use super::planner::{self, BATCH_BYTES, BuildStep, Cut, Plan, View};
use super::progress::Progress;
use super::{Lane, naming};
use crate::error::Result;
use crate::log::Entry;
use crate::model::ids::Sequence;
use crate::telemetry::health::Stage;

/// A full batch takes this many shares of the memory for builds. Even the smallest takes one.
pub const SHARES: u64 = 4;
/// While one of a worker's batches waits for the disk, it builds the next.
const BATCHES_PER_WORKER: usize = 2;

/// Builds the batch that was planned with this view, and as many full ones as follow it.
pub async fn run(lane: &Arc<Lane>, view: &View, expects_more: bool) -> Result<()> {
    lane.pace.lock().is_building = true;
    let outcome = build_and_record(lane, view, expects_more).await;
    lane.pace.lock().is_building = false;
    outcome
}

async fn build_and_record(lane: &Arc<Lane>, view: &View, expects_more: bool) -> Result<()> {
    naming::shape(lane).await?;
    let (cpu, spool) = (&lane.state.env.cpu, &lane.spool);
    cpu.block(|| spool.clear(&lane.progress()).and_then(|()| spool.create()))
        .map_err(|error| spool.unwritable(error))?;

    let (mut turns, stop) = (Turns::default(), CancellationToken::new());
    let started = stream::iter(orders(lane, view, expects_more))
        .and_then(|order| start(lane.clone(), order, turns.next()))
        .take_until(stop.cancelled());
    let mut batches = std::pin::pin!(started.try_buffered(BATCHES_PER_WORKER * lane.state.workers));
    let outcome = record_each(lane, view.progress.cursor.epoch, &mut batches).await;

    // No build may go on writing to the spool once the stage has ended.
    stop.cancel();
    batches.count().await;
    outcome.inspect_err(|_| drop(cpu.block(|| spool.clear(&lane.progress()))))
}

/// Each is cut only when it is asked for, from the log as it is then.
fn orders(lane: &Lane, view: &View, expects_more: bool) -> impl Iterator<Item = Result<Order>> {
    let mut last = None;
    std::iter::from_fn(move || {
        let next = match &last {
            None => order(lane, view, view.progress.cursor.built.next(), expects_more),
            Some(last) => order_after(lane, last),
        };
        next.transpose().map(|next| next.inspect(|order| last = order.cut.entries.last().copied()))
    })
}

/// `None` if the trimmer has just left the lane behind.
fn order(lane: &Lane, View { span, .. }: &View, first: Sequence, expects_more: bool) -> Result<Option<Order>> {
    let mut cut = Cut::default();
    lane.state.log.entries(span.source, first, |entry| cut.push(entry))?;
    let ends_log = cut.entries.last().is_some_and(|entry| entry.sequence >= span.last);
    Ok(cut.begins_at(first).then_some(Order { cut, ends_log, expects_more }))
}

/// The next batch, if the planner would have it built now. One that may yet fill up is left for later.
fn order_after(lane: &Lane, last: &Entry) -> Result<Option<Order>> {
    let (view, first) = (lane.view(), last.sequence.next());
    let oldest = if first <= view.span.last { lane.state.log.entry(lane.source.id, first)? } else { None };
    let Plan::Run(BuildStep::Build { expects_more }) = planner::build(&view, oldest.as_ref()) else { return Ok(None) };
    Ok(order(lane, &view, first, expects_more)?.filter(|order| order.cut.is_closed()))
}

/// Waits for memory, so that batches get it in their order, and then gives the build a task of its own.
async fn start(lane: Arc<Lane>, order: Order, turn: Turn) -> Result<BoxFuture<'static, Result<Option<Built>>>> {
    let shares = (order.cut.bytes * SHARES).div_ceil(BATCH_BYTES).clamp(1, SHARES);
    let memory = lane.shared.build_memory.clone().acquire_many_owned(shares as u32).await;
    let memory = memory.expect("the semaphore is never closed");
    let task = AbortOnDropHandle::new(tokio::spawn(batch::build(lane, order, turn, memory)));
    Ok(Box::pin(async { task.await.map_err(resume_panic).unwrap_or(Ok(None)) }))
}

/// Stops where frames have been trimmed away, or once the lane has gone back since `epoch`.
async fn record_each(
    lane: &Lane,
    epoch: u64,
    mut batches: impl Stream<Item = Result<Option<Built>>> + Unpin,
) -> Result<()> {
    while let Some(Built { batch, sightings, ends_log, started }) = batches.try_next().await?.flatten() {
        if ends_log {
            lane.pace.lock().build_at = None;
        }
        let record = |progress: &mut Progress| {
            let follows = progress.cursor.epoch == epoch;
            if follows {
                progress.note_sightings(&batch, &sightings);
                progress.add_built(batch);
            }
            follows
        };
        if !lane.update(record).await? {
            break;
        }
        lane.health.timed(Stage::Build, started);
        lane.health.succeeded(Stage::Build);
    }
    Ok(())
}
