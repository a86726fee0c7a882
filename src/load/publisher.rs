//! Keeps each destination's `_skippr_tables` true, with one write for each cycle of merges.

use std::sync::Arc;
use std::time::Duration;

use super::Shared;
use super::lane::Trust;
use super::registry::IDLE_GAIN_MIN;
use super::retries::{Audience, Retries};
use super::standing::{own_row, registration};
use super::{Lane, Loader, Target};
use crate::catalog::Shape;
use crate::env::Instant;
use crate::error::Result;
use crate::model::Millis;
use crate::model::registration::Registration;
use crate::model::token::Token;
use crate::state::State;
use crate::telemetry::health::Stage;

/// A slow table holds back `_skippr_tables` for at least this long, or for the interval.
const CYCLE_PATIENCE: Duration = Duration::from_secs(5);
const CYCLE_POLL: Duration = Duration::from_millis(5);
const PAUSE_POLL: Duration = Duration::from_millis(50);
const FRESHNESS_CHECK_EVERY: Duration = Duration::from_secs(5);

pub(super) async fn run(state: Arc<State>, target: Arc<Target>, shared: Arc<Shared>) {
    let mut has_spared = false;
    while target.can_merge() {
        let has_gone_quiet = tokio::select! {
        biased;
        () = target.registry.until_outdated() => false,
        () = tokio::time::sleep(Duration::from_millis(IDLE_GAIN_MIN.unsigned_abs())), if has_spared => true,
        };
        // Wait for the cycle's other tables, so that one statement covers them all.
        let started = Instant::now();
        let patience = CYCLE_PATIENCE.max(target.interval);
        while started.elapsed() < patience && target.lanes().iter().any(|lane| is_mid_cycle(lane)) {
            tokio::time::sleep(CYCLE_POLL).await;
        }
        let started = Instant::now();
        // A warehouse writes any number of rows with one statement, but a lake would rewrite their files.
        let spares_idle = target.profile.uploads_into_tables && !shared.is_hurried() && !has_gone_quiet;
        has_spared = publish_until_done(&state, &target, &shared.audience, spares_idle).await;
        target.health.timed(Stage::Publish, started);
        while started.elapsed() < target.interval * target.profile.publish_intervals && !shared.is_hurried() {
            tokio::time::sleep(PAUSE_POLL).await;
        }
    }
}

/// Returns whether it has left rows out.
async fn publish_until_done(state: &State, target: &Target, audience: &Audience, mut spares_idle: bool) -> bool {
    let mut retries = Retries::new(&state.env.random);
    loop {
        let sent_before = target.statements_sent();
        let error = match publish_all(state, target, std::mem::take(&mut spares_idle)).await {
            Ok(has_spared) => {
                target.health.succeeded(Stage::Publish);
                return has_spared;
            }
            Err(error) => error,
        };
        let was_billed = target.statements_sent() > sent_before;
        target.health.back_off(Stage::Publish, error, retries.wait(target, audience, was_billed)).await;
    }
}

fn is_mid_cycle(lane: &Lane) -> bool {
    let progress = lane.progress();
    let will_build = lane.shared.is_hurried() && progress.cursor.built < lane.span().last;
    let will_merge = progress.batches.back().is_some_and(|batch| !batch.more_coming);
    let is_at_work = will_build || will_merge || lane.pace.lock().is_building;
    is_at_work && !progress.is_awaiting_origin() && lane.health.failure().is_none() && !lane.is_paused()
}

async fn publish_all(state: &State, target: &Target, spares_idle: bool) -> Result<bool> {
    let registry = &target.registry;
    let changes = registry.changes();
    let tenants = target.lanes().into_iter().filter(|lane| lane.tenancy.is_some() && lane.trust() != Trust::Unknown);
    let mut has_spared = target.sources.publish_gathered(spares_idle, || tenant_rows(tenants)).await?;
    let mut is_all = false;
    let gather = || {
        let rows;
        (rows, is_all) = publishable_rows(target, |_| true)?;
        Ok(rows)
    };
    has_spared |= registry.publish_gathered(spares_idle, gather).await?;
    if is_all && !has_spared && registry.changes() == changes {
        drop(state.log.submit(registry.up_to_date_write()).await);
    }
    registry.note_published(changes);
    Ok(has_spared)
}

/// The rows of the tables that are known to be ours, and whether that is all that are claimed.
pub(super) fn publishable_rows(
    target: &Target,
    is_wanted: impl Fn(&Lane) -> bool,
) -> Result<(Vec<Registration>, bool)> {
    let mut rows = Vec::new();
    let mut is_all = true;
    let is_inspected = |lane: &Arc<Lane>| lane.trust() != Trust::Unknown;
    let plain = target.lanes().into_iter().filter(|lane| lane.tenancy.is_none());
    // Tenants are inspected together, so any one speaks for its table.
    let speakers =
        target.tenancies().into_iter().filter_map(|tenancy| tenancy.lanes().into_iter().rev().max_by_key(is_inspected));
    for lane in plain.chain(speakers).filter(|lane| is_wanted(lane)) {
        match lane.claimed() {
            Some(shape) if lane.may_publish() => rows.push(registration(&lane, &shape)?),
            Some(_) => is_all = false,
            None => {}
        }
    }
    Ok((rows, is_all))
}

fn tenant_rows(lanes: impl Iterator<Item = Arc<Lane>>) -> Result<Vec<Registration>> {
    lanes.filter_map(|lane| Some(own_row(&lane, &*lane.claimed()?))).collect()
}

/// Returns once the destination has the rows for this lane's table.
pub(super) async fn publish_now(lane: &Lane, shape: &Shape) -> Result<()> {
    lane.target.sources.publish(tenant_rows(lane.tenancy.iter().flat_map(|tenancy| tenancy.lanes()))?).await?;
    lane.target.registry.publish(vec![registration(lane, shape)?]).await
}

/// Returns once `_skippr_sources` has these floors for these tenants.
pub(super) async fn publish_floors(target: &Target, shape: &Shape, floors: Vec<(&Lane, Token)>) -> Result<()> {
    let rows = floors.into_iter().map(|(lane, floor)| Ok(Registration { floor, ..own_row(lane, shape)? }));
    target.sources.publish(rows.collect::<Result<_>>()?).await
}

pub(super) async fn keep_freshness_true(loader: Arc<Loader>) {
    loop {
        tokio::time::sleep(FRESHNESS_CHECK_EVERY).await;
        if let Err(error) = retract_future_freshness(&loader).await {
            return loader.state.log.fail(error);
        }
    }
}

/// Takes back each `synced_through` that MongoDB's clock shows to be in the future.
pub async fn retract_future_freshness(loader: &Loader) -> Result<()> {
    let is_future = |time: Option<Millis>| time.is_some_and(|time| loader.state.log.clock().is_future(time));
    for lane in loader.lanes().iter().filter(|lane| is_future(lane.progress().cursor.synced_through)) {
        let registry = &lane.target.registry;
        lane.update_with(registry.outdating_write(), |progress| progress.cursor.synced_through = None).await?;
        registry.outdate();
    }
    for target in loader.targets() {
        let is_ours = |row: &Registration| target.lanes().iter().any(|lane| feeds(lane, row));
        if target.registry.knows_any(|row| is_future(row.synced_through) && is_ours(row)) {
            target.registry.outdate();
        }
    }
    Ok(())
}

fn feeds(lane: &Lane, row: &Registration) -> bool {
    lane.trust() == Trust::Inspected
        && lane.owner().source == row.source
        && lane.claimed().is_some_and(|shape| shape.name == row.table_name)
}
