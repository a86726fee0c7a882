//! What each of a lane's stages does next, as a pure function of its state, the log and the time.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use super::lane::Trust;
use super::progress::Progress;
use crate::build::batch::Batch;
use crate::log::{Entry, Span};
use crate::model::Millis;
use crate::model::ids::Sequence;

/// Uncompressed log bytes in one batch.
pub const BATCH_BYTES: u64 = 16 << 20;
const BATCH_FRAMES: usize = 20_000;
/// A lane starts no build while this many batches for each worker await their upload.
const SPOOLED_BATCHES: usize = 2;
const UNMERGED_BATCHES: usize = 256;
/// Where nothing can be merged, full batches are uploaded beyond that, up to this many.
pub const PARKED_BATCHES: usize = 2048;
pub const GROUP_BATCHES: usize = 32;
/// While a backlog is worked off, merging takes at most about one part in this many of the time.
const MERGE_SHARE: Millis = 10;
/// Capture is working off a backlog when it is this far behind.
const CATCHING_UP_LAG: Millis = 3000;
/// How long a batch may be overdue while more is on its way, and how often that is looked at.
const GATHERING_MAX: Millis = 10_000;
const GATHERING_POLL: Millis = 250;

/// All that a decision goes by. Times are those of the steady clock.
#[derive(Clone)]
pub struct View {
    pub progress: Arc<Progress>,
    pub span: Span,
    pub trust: Trust,
    /// The table has a name.
    pub is_named: bool,
    /// The stored tables of that name are known to be ours.
    pub is_claimed: bool,
    /// The uploaded files have been looked for since the last start or failure.
    pub has_checked_uploads: bool,
    pub now: Millis,
    /// When the oldest frame that is not built must go.
    pub build_at: Millis,
    pub tidy_at: Option<Millis>,
    pub last_merge_took: Millis,
    pub capture_lag: Millis,
    pub is_stream_busy: bool,
    pub is_paused: bool,
    pub is_hurried: bool,
    pub is_log_full: bool,
    pub interval: Millis,
    pub can_merge: bool,
    pub uploads_into_tables: bool,
    pub group_rows: u64,
    pub workers: usize,
}

#[derive(Debug, PartialEq)]
pub enum Plan<S> {
    Run(S),
    /// Nothing, until the lane or the log changes or this time comes.
    Wait(Option<Millis>),
}

const IDLE: Option<Millis> = None;

#[derive(Debug, PartialEq)]
pub enum BuildStep {
    /// Asks capture for an origin at this sequence or later, and waits.
    RequestOrigin(Sequence),
    AdoptOrigin,
    /// With `expects_more`, later batches will be right behind these, so merging them alone would be wasteful.
    Build {
        expects_more: bool,
    },
    /// Too many batches wait at a destination that cannot merge.
    Refuse,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum MergeStep {
    /// The destination cannot merge.
    Refuse,
    Inspect,
    /// The lane was detached, and has merged all that it had built.
    Reattach,
    /// The first so many batches together, and then the housekeeping.
    Merge {
        batches: usize,
    },
    Tidy,
}

/// The first tick after a frame was captured. A destination's tables share their ticks, so that a warehouse wakes once.
pub fn tick_after(captured_at: Millis, interval: Millis) -> Millis {
    let interval = interval.max(1);
    (captured_at / interval + 1) * interval
}

/// `oldest` is the first frame that is not built, if the log holds it.
pub fn build(view: &View, oldest: Option<&Entry>) -> Plan<BuildStep> {
    let View { progress, span, .. } = view;
    if !span.has_begun() || view.is_paused {
        return Plan::Wait(IDLE);
    }
    if progress.is_awaiting_origin() {
        let after_latest = span.origin.map_or(Sequence::FIRST, |(sequence, _)| sequence.next());
        let has_origin = progress.usable_origin(span).is_some();
        return Plan::Run(if has_origin { BuildStep::AdoptOrigin } else { BuildStep::RequestOrigin(after_latest) });
    }
    let Some(oldest) = oldest.filter(|_| !progress.is_detached(span)) else { return Plan::Wait(IDLE) };
    let is_crowded = progress.batches.len() >= UNMERGED_BATCHES;
    if progress.spooled().count() >= SPOOLED_BATCHES * view.workers || (is_crowded && view.can_merge) {
        return Plan::Wait(IDLE);
    }
    if progress.batches.len() >= PARKED_BATCHES {
        return Plan::Run(BuildStep::Refuse);
    }

    let has_turning_point = span.last_marker >= oldest.sequence && !span.snapshot_running;
    let is_full = span.raw_bytes.saturating_sub(oldest.raw_offset) >= BATCH_BYTES;
    // A snapshot's end is a turning point, so hurrying before that would only make small files.
    let is_urgent = view.is_hurried && (!span.snapshot_running || view.is_log_full);
    let is_time = is_urgent || view.now >= view.build_at;
    if !is_full && !has_turning_point {
        if is_crowded && !is_urgent {
            return Plan::Wait(IDLE);
        }
        if !is_time {
            return Plan::Wait(Some(view.build_at));
        }
        if !is_urgent && is_more_on_its_way(view, oldest) && view.now - view.build_at < GATHERING_MAX {
            return Plan::Wait(Some(view.now + GATHERING_POLL));
        }
        // One batch already waits for a slow merge. Changes gather in the log until it has its turn.
        let has_queued = progress.batches.iter().skip(1).next_back().is_some_and(|batch| !batch.more_coming);
        if has_queued && view.can_merge {
            return Plan::Wait(IDLE);
        }
    }
    let is_catching_up = span.snapshot_running || is_capture_behind(view);
    Plan::Run(BuildStep::Build { expects_more: !view.is_hurried && !has_turning_point && (is_catching_up || !is_time) })
}

fn is_capture_behind(view: &View) -> bool {
    view.capture_lag > CATCHING_UP_LAG
}

/// A backlog is arriving, or a first snapshot awaits a reader. With many tables, a batch of each at every tick
/// would take the processors from capture.
fn is_more_on_its_way(view: &View, oldest: &Entry) -> bool {
    let is_backlog = view.is_stream_busy && is_capture_behind(view);
    let awaits_first_rows =
        oldest.sequence == Sequence::FIRST && view.span.snapshot_running && view.span.raw_bytes == 0;
    is_backlog || awaits_first_rows
}

/// The frames of one batch.
#[derive(Default)]
pub struct Cut {
    pub entries: Vec<Entry>,
    /// Uncompressed.
    pub bytes: u64,
}

impl Cut {
    /// False once it takes no more.
    pub fn push(&mut self, entry: Entry) -> bool {
        self.bytes += entry.raw_bytes;
        self.entries.push(entry);
        !self.is_closed()
    }

    /// A floor ends a batch, so that no newer row loads before the sweep.
    pub fn is_closed(&self) -> bool {
        let has_floor = self.entries.last().and_then(|entry| entry.marker?.floor()).is_some();
        has_floor || self.bytes >= BATCH_BYTES || self.entries.len() >= BATCH_FRAMES
    }

    pub fn begins_at(&self, first: Sequence) -> bool {
        self.entries.first().is_some_and(|entry| entry.sequence == first)
    }
}

/// The number of the batch to upload.
pub fn upload(view: &View) -> Plan<u64> {
    let may_upload = if !view.can_merge {
        view.is_named
    } else if view.uploads_into_tables {
        // Nothing may be put into a table's folder before the table is known to be ours.
        view.is_claimed && view.trust != Trust::Unknown
    } else {
        view.is_claimed
    };
    match view.progress.spooled().next() {
        Some(batch) if may_upload && !view.is_paused => Plan::Run(batch.number),
        _ => Plan::Wait(IDLE),
    }
}

pub fn merge(view: &View) -> Plan<MergeStep> {
    if !view.span.has_begun() || view.is_paused {
        return Plan::Wait(IDLE);
    }
    if !view.can_merge {
        return Plan::Run(MergeStep::Refuse);
    }
    if view.trust != Trust::Inspected || !view.has_checked_uploads {
        return Plan::Run(MergeStep::Inspect);
    }
    if view.progress.is_detached(&view.span) && view.progress.batches.is_empty() {
        return Plan::Run(MergeStep::Reattach);
    }
    let group = merge_group(view);
    let merge_at = group.map(|(_, due_at)| due_at);
    match group {
        Some((batches, due_at)) if due_at <= view.now => Plan::Run(MergeStep::Merge { batches }),
        _ if view.tidy_at.is_some_and(|time| time <= view.now) => Plan::Run(MergeStep::Tidy),
        _ => Plan::Wait(merge_at.into_iter().chain(view.tidy_at).min()),
    }
}

/// How many of the first batches are merged together next, and when.
pub fn merge_group(view: &View) -> Option<(usize, Millis)> {
    let progress = &view.progress;
    let ready: Vec<&Batch> = progress.batches.iter().take_while(|batch| batch.uploaded).map(Arc::as_ref).collect();
    let first = ready.first().filter(|_| !progress.is_awaiting_origin() && !view.is_paused)?;
    let mut count = 0;
    let mut rows = 0;
    let mut is_closed = false;
    while !is_closed && let Some(batch) = ready.get(count).filter(|batch| batch.layout == first.layout) {
        count += 1;
        rows += batch.rows();
        is_closed = batch.floor.is_some() || rows >= view.group_rows || count >= GROUP_BATCHES;
    }
    let last = ready[count - 1];
    let ends_log = progress.merged() < last.last && last.last >= view.span.last;
    let cannot_grow = is_closed || count < ready.len() || !last.more_coming;
    if cannot_grow || (view.is_hurried && ends_log) {
        return Some((count, Millis::MIN));
    }
    Some((count, first.built_at + view.interval.max(view.last_merge_took * MERGE_SHARE)))
}
