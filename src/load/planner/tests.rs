use super::Plan::*;
use super::*;
use crate::build::batch::{Bounds, DataFile, Format};
use crate::load::phase::Phase;
use crate::log::frame::Marker;
use crate::model::Role;
use crate::model::ids::ColumnId;
use crate::model::token::Token;
use crate::model::types::ColumnType;

const NOW: Millis = 10_000;
const LATER: Millis = 11_000;

/// A name, how its view differs from the usual one, and the plan for that.
type Case<S> = (&'static str, fn(&mut View), Plan<S>);

/// A whole table that has built 10 of 12 small frames, before the tick at which the others must go.
fn usual_view() -> View {
    let mut progress = Progress::default();
    progress.cursor.phase = Phase::Whole;
    progress.cursor.built = Sequence(10);
    let origin = Some((Sequence(1), Token::at(1000)));
    View {
        progress: Arc::new(progress),
        span: Span { last: Sequence(12), raw_bytes: 1200, origin, last_marker: Sequence(2), ..Span::default() },
        trust: Trust::Inspected,
        is_named: true,
        is_claimed: true,
        has_checked_uploads: true,
        now: NOW,
        build_at: LATER,
        tidy_at: None,
        last_merge_took: 0,
        capture_lag: 0,
        is_stream_busy: false,
        is_paused: false,
        is_hurried: false,
        is_log_full: false,
        interval: 1000,
        can_merge: true,
        uploads_into_tables: true,
        workers: 2,
        group_rows: 100,
    }
}

/// Checks each case, whose changes come on top of those of `first`.
fn check<S: PartialEq + std::fmt::Debug>(first: fn(&mut View), plan: impl Fn(&View) -> Plan<S>, cases: Vec<Case<S>>) {
    for (name, change, expected) in cases {
        let mut view = usual_view();
        first(&mut view);
        change(&mut view);
        assert_eq!(plan(&view), expected, "{name}");
    }
}

fn progress(view: &mut View) -> &mut Progress {
    Arc::make_mut(&mut view.progress)
}

fn entry(sequence: u64, raw_bytes: u64, marker: Option<Marker>) -> Entry {
    Entry {
        sequence: Sequence(sequence),
        stored_bytes: 1,
        raw_bytes,
        raw_offset: 1000,
        captured_at: 0,
        through_before: 0,
        token_min: Token::default(),
        marker,
    }
}

/// Adds batches of 10 rows that end with frame 10, and that expect more behind them.
fn add_batches(view: &mut View, count: usize, uploaded: bool) {
    let bounds = Bounds::of("n:1", Token::default());
    let file = DataFile {
        name: String::new(),
        role: Role::Current,
        format: Format::Parquet,
        rows: 10,
        bytes: 1,
        crc32: 0,
        bounds,
        source: None,
        synced_at: None,
    };
    let batch = Batch { first: Sequence(10), last: Sequence(10), files: vec![file], built_at: NOW, ..Batch::default() };
    let batches = &mut progress(view).batches;
    for _ in 0..count {
        batches.push_back(Arc::new(Batch {
            number: batches.len() as u64,
            more_coming: true,
            uploaded,
            ..batch.clone()
        }));
    }
}

fn batch(view: &mut View, index: usize) -> &mut Batch {
    Arc::make_mut(&mut progress(view).batches[index])
}

fn plan_build(view: &View) -> Plan<BuildStep> {
    let first = view.progress.cursor.built.next();
    let is_held = first > view.span.trimmed && first <= view.span.last;
    build(view, is_held.then(|| entry(first.0, 100, None)).as_ref())
}

const ALONE: Plan<BuildStep> = Run(BuildStep::Build { expects_more: false });
const WITH_MORE: Plan<BuildStep> = Run(BuildStep::Build { expects_more: true });

#[test]
fn a_batch_is_built_at_its_tick_or_when_waiting_would_gain_nothing() {
    let cases: Vec<Case<BuildStep>> = vec![
        ("before the tick", |_| {}, Wait(Some(LATER))),
        ("at the tick", |view| view.now = LATER, ALONE),
        ("hurried", |view| view.is_hurried = true, ALONE),
        ("a full batch", |view| view.span.raw_bytes += BATCH_BYTES, WITH_MORE),
        ("a snapshot has ended", |view| view.span.last_marker = Sequence(11), ALONE),
        ("all is built", |view| view.span.last = Sequence(10), Wait(None)),
        ("the source is not in the log yet", |view| view.span = Span::default(), Wait(None)),
    ];
    check(|_| {}, plan_build, cases);
}

#[test]
fn a_running_snapshot_is_built_in_full_batches_unless_the_log_needs_room() {
    let running = |view: &mut View| {
        view.span.snapshot_running = true;
        view.span.last_marker = Sequence(11);
        view.is_hurried = true;
    };
    let cases: Vec<Case<BuildStep>> = vec![
        ("hurried", |_| {}, Wait(Some(LATER))),
        ("the log is full", |view| view.is_log_full = true, ALONE),
        ("a full batch", |view| view.span.raw_bytes += BATCH_BYTES, ALONE),
    ];
    check(running, plan_build, cases);
}

#[test]
fn a_small_batch_waits_a_while_for_more_that_is_on_its_way() {
    fn backlog(view: &mut View) {
        view.now = LATER;
        view.is_stream_busy = true;
        view.capture_lag = CATCHING_UP_LAG + 1;
    }
    let cases: Vec<Case<BuildStep>> = vec![
        ("a backlog arrives", |_| {}, Wait(Some(LATER + GATHERING_POLL))),
        ("for too long", |view| view.now += GATHERING_MAX, WITH_MORE),
        ("the stream is behind, but quiet", |view| view.is_stream_busy = false, WITH_MORE),
        ("the stream is busy, but not behind", |view| view.capture_lag = 0, ALONE),
        ("hurried", |view| view.is_hurried = true, ALONE),
        ("a full batch", |view| view.span.raw_bytes += BATCH_BYTES, WITH_MORE),
    ];
    check(backlog, plan_build, cases);

    fn first_snapshot(view: &mut View) {
        view.now = LATER;
        progress(view).cursor.built = Sequence::START;
        view.span = Span { last: Sequence::FIRST, raw_bytes: 0, snapshot_running: true, ..view.span };
    }
    let cases: Vec<Case<BuildStep>> = vec![
        ("no document has been read", |_| {}, Wait(Some(LATER + GATHERING_POLL))),
        ("for too long", |view| view.now += GATHERING_MAX, WITH_MORE),
        ("some have", |view| view.span.raw_bytes = 1100, WITH_MORE),
    ];
    check(first_snapshot, plan_build, cases);
}

#[test]
fn building_waits_for_the_stages_after_it() {
    fn queue_behind_a_merge(view: &mut View) {
        add_batches(view, 2, true);
        batch(view, 1).more_coming = false;
    }
    let cases: Vec<Case<BuildStep>> = vec![
        ("capture is catching up", |view| view.capture_lag = CATCHING_UP_LAG + 1, WITH_MORE),
        ("the spool has room", |view| add_batches(view, SPOOLED_BATCHES * 2 - 1, false), ALONE),
        ("the spool is full", |view| add_batches(view, SPOOLED_BATCHES * 2, false), Wait(None)),
        ("too many are unmerged", |view| add_batches(view, UNMERGED_BATCHES, true), Wait(None)),
        ("one waits behind a merge", queue_behind_a_merge, Wait(None)),
        ("detached", |view| view.span.trimmed = Sequence(11), Wait(None)),
    ];
    check(|view| view.now = LATER, plan_build, cases);
}

#[test]
fn where_nothing_can_be_merged_only_full_batches_pile_up_and_only_so_far() {
    let crowded = |view: &mut View| {
        view.now = LATER;
        view.can_merge = false;
        add_batches(view, UNMERGED_BATCHES, true);
    };
    let cases: Vec<Case<BuildStep>> = vec![
        ("a small batch", |_| {}, Wait(None)),
        ("a full batch", |view| view.span.raw_bytes += BATCH_BYTES, ALONE),
        ("at the limit", |view| add_batches(view, PARKED_BATCHES - UNMERGED_BATCHES, true), Run(BuildStep::Refuse)),
    ];
    check(crowded, plan_build, cases);
}

#[test]
fn an_origin_is_requested_unless_the_log_holds_one_that_will_do() {
    const REQUEST: Plan<BuildStep> = Run(BuildStep::RequestOrigin(Sequence(2)));
    let cases: Vec<Case<BuildStep>> = vec![
        ("held", |_| {}, Run(BuildStep::AdoptOrigin)),
        ("trimmed", |view| view.span.trimmed = Sequence(1), REQUEST),
        ("too early", |view| progress(view).cursor.phase = Phase::AwaitingOrigin { from: Sequence(2) }, REQUEST),
        ("below the floor", |view| progress(view).cursor.floor = Token::MAX, REQUEST),
    ];
    check(|view| progress(view).cursor.phase = Phase::EMPTY, plan_build, cases);
}

#[test]
fn frames_are_cut_at_a_floor_and_at_a_batchs_size() {
    let (half, floor) = (BATCH_BYTES / 2, Some(Marker::Emptied(Token::default())));
    // The frames from 1 on, how many of them the batch has, and whether it is closed.
    let cases = [
        (vec![(1, None), (1, None)], 2, false),
        (vec![(1, None), (0, floor), (1, None)], 2, true),
        (vec![(half, None); 3], 2, true),
        (vec![(BATCH_BYTES, None), (0, floor)], 1, true),
        (vec![(1, None); BATCH_FRAMES + 1], BATCH_FRAMES, true),
        (vec![], 0, false),
    ];
    for (frames, count, is_closed) in cases {
        let mut cut = Cut::default();
        (1..).zip(&frames).all(|(sequence, (bytes, marker))| cut.push(entry(sequence, *bytes, *marker)));
        assert_eq!((cut.entries.len(), cut.is_closed()), (count, is_closed));
        assert_eq!(cut.begins_at(Sequence::FIRST), count > 0);
        assert!(!cut.begins_at(Sequence::START));
    }
}

#[test]
fn nothing_is_uploaded_into_a_table_that_may_be_anothers() {
    let untrusted = |view: &mut View| {
        add_batches(view, 1, true);
        add_batches(view, 2, false);
        view.trust = Trust::Unknown;
    };
    fn unclaimed_staging(view: &mut View) {
        view.uploads_into_tables = false;
        view.is_claimed = false;
    }
    let cases: Vec<Case<u64>> = vec![
        ("not inspected", |_| {}, Wait(None)),
        ("inspected", |view| view.trust = Trust::Inspected, Run(1)),
        ("after a failed merge", |view| view.trust = Trust::Interrupted, Run(1)),
        ("into a staging area", |view| view.uploads_into_tables = false, Run(1)),
        ("into a staging area, unclaimed", unclaimed_staging, Wait(None)),
        ("no inspection can come", |view| view.can_merge = false, Run(1)),
    ];
    check(untrusted, upload, cases);
}

#[test]
fn an_idle_lane_only_inspects_reattaches_and_tidies() {
    let cases: Vec<Case<MergeStep>> = vec![
        ("idle", |_| {}, Wait(None)),
        ("at the start", |view| view.trust = Trust::Unknown, Run(MergeStep::Inspect)),
        ("after a failure", |view| view.trust = Trust::Interrupted, Run(MergeStep::Inspect)),
        ("after a command's inspection", |view| view.has_checked_uploads = false, Run(MergeStep::Inspect)),
        ("no warehouse", |view| view.can_merge = false, Run(MergeStep::Refuse)),
        ("detached", |view| view.span.trimmed = Sequence(11), Run(MergeStep::Reattach)),
        ("tidying is due", |view| view.tidy_at = Some(NOW), Run(MergeStep::Tidy)),
        ("tidying is ahead", |view| view.tidy_at = Some(LATER), Wait(Some(LATER))),
        ("only spooled batches", |view| add_batches(view, 1, false), Wait(None)),
    ];
    check(|_| {}, merge, cases);
}

#[test]
fn batches_are_merged_together_once_their_group_cannot_grow() {
    let first = |batches| Run(MergeStep::Merge { batches });
    fn hurried_at_the_end(view: &mut View) {
        view.is_hurried = true;
        view.span.last = Sequence(10);
    }
    let cases: Vec<Case<MergeStep>> = vec![
        ("more are coming", |_| {}, Wait(Some(NOW + 1000))),
        ("more are coming, after a slow merge", |view| view.last_merge_took = 500, Wait(Some(NOW + 5000))),
        ("the wait is over", |view| view.now += 1000, first(3)),
        ("no more are coming", |view| batch(view, 2).more_coming = false, first(3)),
        ("a floor", |view| batch(view, 1).floor = Some(Token::MAX), first(2)),
        ("other columns", |view| batch(view, 1).layout.columns = vec![(ColumnId(1), ColumnType::Double)], first(1)),
        ("enough rows", |view| add_batches(view, 20, true), first(10)),
        ("hurried, with frames to build", |view| view.is_hurried = true, Wait(Some(NOW + 1000))),
        ("hurried, at the log's end", hurried_at_the_end, first(3)),
        ("detached", |view| view.span.trimmed = Sequence(11), Wait(Some(NOW + 1000))),
        ("an origin is awaited", |view| progress(view).cursor.phase = Phase::EMPTY, Wait(None)),
    ];
    check(|view| add_batches(view, 3, true), merge, cases);
}

#[test]
fn a_paused_lane_neither_asks_for_a_snapshot_nor_inspects() {
    let waiting = View { progress: Arc::default(), trust: Trust::Unknown, ..usual_view() };
    let paused = View { is_paused: true, ..waiting.clone() };

    assert_eq!((build(&waiting, None), merge(&waiting)), (Run(BuildStep::AdoptOrigin), Run(MergeStep::Inspect)));
    assert_eq!((build(&paused, None), merge(&paused)), (Wait(None), Wait(None)));
}
