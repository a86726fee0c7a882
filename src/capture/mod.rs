//! Capture: from MongoDB into the log. Nothing else appends frames.
//!
//! One task owns capture's state. The stream's reader and the snapshot's
//! copiers hand it their results, and it writes each of them together with the
//! position that it reaches. After any error it opens the stream again from
//! that position.

mod census;
mod changes;
mod checkpoint;
mod checkpointer;
mod collections;
mod continuity;
mod copiers;
mod ingest;
mod oversized;
mod pace;
mod reader;
mod recorder;
mod recovery;
pub mod redact;
pub mod repair;
mod snapshot;
mod startup;
pub mod unmatched;
mod watchdog;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use self::checkpointer::Checkpointer;
pub use self::checkpointer::{restore, stored_time};
use self::copiers::Copiers;
use self::ingest::Ingest;
use self::reader::{Page, Reader};
use self::snapshot::Report;
pub use self::startup::{beginning, check_awaited, check_selection, check_stream, require_deployment};
pub use self::watchdog::Majority;
use crate::env::retry::Backoff;
use crate::env::signal::Signal;
use crate::error::{Cause, Error, Kind, Result};
use crate::log::Write;
use crate::log::records::Records;
use crate::source::Connection;
use crate::source::failure::code;
use crate::source::request::{Paging, Start, Watch};
use crate::state::State;
use crate::telemetry::health::Stage;

const BATCH_EVENTS: u32 = 16_384;
/// This many batches in a row must arrive in time before larger ones are tried again.
const BATCHES_BEFORE_GROWING: u32 = 200;

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// Someone waits for the stream to catch up, so the server should not hold an empty batch for long.
    pub hurry: bool,
    /// Recover from a lost position even under `on_oplog_lost = "stop"`.
    pub accept_gap: bool,
}

pub struct Capture {
    state: Arc<State>,
    options: Options,
    checkpointer: Checkpointer,
    census: census::Schedule,
    ingest: Ingest,
    copiers: Copiers,
    /// How many events the server is asked for at once.
    batch_events: u32,
    backoff: Backoff,
    /// Raised for each new primary.
    elections: Arc<Signal>,
    /// The stream has delivered a page in this run, so a later refusal may pass.
    has_followed: bool,
}

/// What the reader or a copier has for capture.
enum Input {
    Page(Result<Option<Page>>),
    Report(Report),
}

impl Capture {
    /// Captures for good, and returns only an error that retrying cannot mend.
    ///
    /// `first_write` is stored once the server has passed the start-up checks, and `accepted` then gets it.
    pub async fn run<F: Future<Output = Result<Connection>>>(
        state: Arc<State>,
        stored: Records,
        first_write: Write,
        options: Options,
        connect: impl Fn() -> F,
        accepted: impl FnOnce(Connection),
    ) -> Result<std::convert::Infallible> {
        let (copiers, mut reports) = Copiers::new(&state);
        let mut capture = Capture {
            checkpointer: Checkpointer::new(state.clone(), &stored, first_write, options.hurry)?,
            census: census::Schedule::new(),
            ingest: Ingest::new(),
            copiers,
            batch_events: BATCH_EVENTS,
            backoff: Backoff::new(&state.env.random),
            elections: Arc::default(),
            has_followed: false,
            state: state.clone(),
            options,
        };
        drop(stored);
        let server = loop {
            match connect().await {
                Ok(server) => break server,
                Err(error) => capture.wait_to_retry(error).await?,
            }
        };
        let watchdog = watchdog::run(state.clone(), server.clone(), capture.elections.clone());
        let _watchdog = AbortOnDropHandle::new(tokio::spawn(watchdog));
        while let Err(error) = capture.start(&server).await {
            capture.wait_to_retry(error).await?;
        }
        accepted(server.clone());
        loop {
            if let Err(error) = capture.follow(&server, &mut reports).await {
                capture.has_followed |= state.capture.connected.swap(false, Ordering::Relaxed);
                capture.recover(&server, error).await?;
            }
        }
    }

    /// Passes on an error that waiting cannot mend.
    async fn wait_to_retry(&mut self, error: Error) -> Result<()> {
        if error.kind != Kind::Retry {
            return Err(error);
        }
        self.back_off(error).await;
        Ok(())
    }

    async fn back_off(&mut self, error: Error) {
        self.state.capture.health.back_off(Stage::Capture, error, self.backoff.wait()).await;
    }

    async fn start(&mut self, server: &Connection) -> Result<()> {
        let (config, checkpointer) = (&self.state.config, &mut self.checkpointer);
        // Read first, so that whatever the listing misses is still ahead in the stream.
        let now = server.now().await?;
        let census = self.census.take(server, config).await?;
        let is_first_run = checkpointer.checkpoint.time == 0;
        if !is_first_run {
            let uuids: Vec<_> = checkpointer.collections.all().filter_map(|tracked| tracked.stored.uuid()).collect();
            startup::check_deployment(server, config, &checkpointer.checkpoint, census, &uuids).await?;
        }
        startup::check_selection(server, config, &census.listing).await?;
        if is_first_run {
            checkpointer.checkpoint.deployment = server.deployment.clone();
            *self.state.deployment.lock() = server.deployment.clone();
            checkpointer.follow_from(&startup::beginning(server, config, &now).await?);
        }
        checkpointer.collections.register_listed(&census.listing);
        Ok(())
    }

    /// Makes ready to open the stream again after `error`, unless that ends capture.
    async fn recover(&mut self, server: &Connection, error: Error) -> Result<()> {
        let error = if code::is_too_large(&error) {
            let Err(error) = recovery::pass_large_event(&mut self.checkpointer, server, error).await else {
                return Ok(());
            };
            error
        } else if error.is(Cause::Discontinuity) {
            match recovery::start_over(&mut self.checkpointer, server, error, self.options.accept_gap).await {
                Ok(()) => {
                    self.census = census::Schedule::new();
                    return Ok(());
                }
                Err(error) if error.kind == Kind::Retry => error,
                Err(error) => return Err(error),
            }
        } else if error.kind == Kind::Damaged || (error.kind != Kind::Retry && !self.has_followed) {
            return Err(error);
        } else {
            error
        };
        if error.is(Cause::Timeout) {
            self.batch_events = (self.batch_events / 16).max(1);
        }
        self.back_off(error).await;
        Ok(())
    }

    async fn open_stream(&mut self, server: &Connection) -> Result<Reader> {
        let checkpoint = &mut self.checkpointer.checkpoint;
        let watch = Watch::Selection {
            config: &self.state.config,
            split_events: checkpoint.split_events,
            skip_oversized_through: checkpoint.skip_oversized_through,
        };
        self.ingest.stream = server.digest(watch);
        if checkpoint.resume.take_if(|resume| resume.stream != self.ingest.stream).is_some() {
            checkpoint.ordinals.rewind();
        }
        let start = checkpoint.resume.as_ref().map_or(Start::At(checkpoint.time), Start::After);
        let wait = Duration::from_millis(if self.options.hurry { 10 } else { 500 });
        let cursor = server.watch(watch, start, Paging { events: self.batch_events, wait, on_primary: false }).await;
        // Checked after the opening, since a cursor does not outlive its server's restart.
        require_deployment(&checkpoint.deployment, &server.identify().await?)?;
        continuity::check(server, checkpoint).await?;
        Ok(Reader::start(cursor?, server.is_sharded(), checkpoint.split_events))
    }

    /// Returns `Ok` when the stream must be opened again.
    async fn follow(&mut self, server: &Connection, reports: &mut mpsc::Receiver<Report>) -> Result<()> {
        let (state, elections) = (self.state.clone(), self.elections.clone());
        let elections_seen = elections.seen();
        let mut reader = self.open_stream(server).await?;
        // They take turns, so that neither a backlog nor a snapshot starves the other.
        let mut inputs = stream::select(
            stream::poll_fn(|context| reader.poll_next(context).map(|page| Some(Input::Page(page)))),
            stream::poll_fn(|context| reports.poll_recv(context).map(|report| report.map(Input::Report))),
        );
        let mut small_batches = 0;
        while small_batches < BATCHES_BEFORE_GROWING {
            self.copiers.start_due(&mut self.checkpointer, server).await?;
            if self.census.is_due() {
                self.census.take(server, &state.config).await?;
            }
            let input = tokio::select! {
                biased;
                // The stream's own member may be the new primary.
                () = elections.raised_since(elections_seen), if server.prefers_secondaries() => return Ok(()),
                () = state.catalog.origin_requested.notified() => None,
                input = inputs.next() => input,
            };
            match input {
                Some(Input::Page(page)) => {
                    let Some(page) = page? else { return Ok(()) };
                    let store = self.ingest.store(&mut self.checkpointer, &mut self.census, server, &page);
                    match page.is_small() {
                        true => store.await?,
                        false => state.capture.storing_large_page(|| state.env.clock.steady(), store).await?,
                    }
                    state.capture.connected.store(true, Ordering::Relaxed);
                    state.capture.health.succeeded(Stage::Capture);
                    self.backoff.reset();
                    small_batches += u32::from(self.batch_events < BATCH_EVENTS);
                }
                Some(Input::Report(report)) => {
                    collections::snapshots::apply_report(&mut self.checkpointer.collections, report);
                    self.checkpointer.commit(server, None).await?;
                }
                None => {
                    let served = self.copiers.serve_requests(&mut self.checkpointer, server).await;
                    served.inspect_err(|_| state.catalog.origin_requested.notify_one())?;
                }
            }
        }
        self.batch_events = (self.batch_events * 4).min(BATCH_EVENTS);
        Ok(())
    }
}
