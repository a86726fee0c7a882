//! Tables with a file that is missing or cannot be read. They stop until `resync` gives that file up.
//!
//! Waiting leaves the operator the better repair, which is to put the file back.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Lane, Loader, inspect, naming, publisher};
use crate::error::{Damage, Error, Result};
use crate::model::Role;

/// While this lives, its lanes give up the damaged files that they meet.
pub struct Salvage(Vec<Arc<Lane>>);

impl Salvage {
    /// Also writes `_skippr_tables` anew where that is damaged.
    pub async fn allow(loader: &Loader, lanes: &[Arc<Lane>]) -> Result<Salvage> {
        for lane in lanes {
            lane.salvages.fetch_add(1, Ordering::SeqCst);
        }
        let salvage = Salvage(lanes.to_vec());
        for target in loader.targets().iter().filter(|target| target.profile.uploads_into_tables) {
            target.invalidate_ledgers();
            let sources = Some(&target.sources).filter(|_| !target.tenancies().is_empty());
            for ledger in [&target.registry].into_iter().chain(sources) {
                // Any other error is the loading's to report.
                if let Some(damage) = ledger.rows().await.err().as_ref().and_then(Error::damage) {
                    tracing::warn!("{} of {} is damaged; it is written again", damage.table, target.name);
                    target.destination.discard(damage).await?;
                    target.registry.outdate();
                }
            }
        }
        Ok(salvage)
    }
}

impl Drop for Salvage {
    fn drop(&mut self) {
        for lane in &self.0 {
            lane.salvages.fetch_sub(1, Ordering::SeqCst);
        }
    }
}

/// The damage behind an error and its table's role, if a snapshot can make up for what would be given up.
/// It cannot for a history whose metadata is damaged, which would lose every row.
fn salvageable<'e>(lane: &Lane, error: &'e Error) -> Option<(&'e Damage, Role)> {
    let (damage, shape) = (error.damage()?, lane.table.shape()?);
    let role = lane.table.roles(&shape).into_iter().find(|role| role.table_name(&shape.name) == damage.table)?;
    (role != Role::History || !damage.in_metadata).then_some((damage, role))
}

/// Gives damage the hint that suits its table. Any other error passes as it is.
pub fn explain_damage(lane: &Lane, error: Error) -> Error {
    let Some((_, role)) = salvageable(lane, &error) else { return error };
    let loss = match role {
        Role::History => ", which gives up the history in it",
        Role::Current if lane.table.options.soft_deletes => {
            ", which may lose the rows in it that are marked as deleted"
        }
        _ => "",
    };
    error.hint(format!("restore the file from a backup, or run `tailwater resync {}`{loss}", lane.source.namespace))
}

/// Passes the error on, unless it is damage that the lane may give up.
pub(super) async fn give_up_damage(lane: &Arc<Lane>, error: Error) -> Result<()> {
    let is_allowed = lane.siblings().iter().any(|lane| lane.salvages.load(Ordering::SeqCst) > 0);
    let Some((damage, role)) = salvageable(lane, &error).filter(|_| is_allowed) else {
        return Err(explain_damage(lane, error));
    };
    let shape = naming::shape(lane).await?;
    // The table's own mark may be unreadable.
    inspect::require_ours(lane, &shape, &[(Role::Current, None)]).await?;
    tracing::warn!("{}; it is given up, and the table is loaded again in full", error.message);
    if role == Role::History {
        lane.report_gap();
    }
    inspect::start_over(lane).await?;
    // Analysts must not take the table for whole once it can be read again.
    publisher::publish_now(lane, &shape).await?;
    lane.target.destination.discard(damage).await
}
