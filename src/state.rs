//! What the stages of one pipeline share: the environment, the log, the catalog and capture's health.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::catalog::{Catalog, SourceCollection};
use crate::config::Config;
use crate::env::{Env, Instant};
use crate::error::Result;
use crate::log::Log;
use crate::log::records::{self, Records};
use crate::model::Millis;
use crate::model::deployment::{Deployment, Owner};
use crate::telemetry::health::Health;

/// How long the stream counts as busy after a large page has been stored.
const BUSY_FOR: Millis = 1000;

pub struct State {
    pub env: Env,
    pub config: Config,
    /// Tells this pipeline's staged files from any other's.
    pub id: String,
    /// See [`crate::env::capacity`].
    pub workers: usize,
    pub log: Log,
    pub catalog: Catalog,
    pub deployment: Mutex<Deployment>,
    pub capture: CaptureStatus,
    /// `log.max_size`, or less while the disk is nearly full.
    pub log_limit: AtomicU64,
}

pub struct CaptureStatus {
    pub health: Health,
    pub connected: AtomicBool,
    pub paused: AtomicBool,
    /// On the steady clock.
    busy_until: AtomicI64,
    /// When the stream last moved, or was last seen to have everything.
    pub advanced_at: Mutex<Instant>,
}

impl CaptureStatus {
    fn new() -> CaptureStatus {
        CaptureStatus {
            health: Health::new("", ""),
            connected: false.into(),
            paused: false.into(),
            busy_until: Millis::MIN.into(),
            advanced_at: Mutex::new(Instant::now()),
        }
    }

    pub fn note_progress(&self) {
        *self.advanced_at.lock() = Instant::now();
    }

    /// The stream is busy however long that takes, as it may with lookups in hundreds of collections.
    pub async fn storing_large_page<T>(&self, now: impl Fn() -> Millis, store: impl Future<Output = T>) -> T {
        self.busy_until.store(Millis::MAX, Ordering::Relaxed);
        let outcome = store.await;
        self.busy_until.store(now() + BUSY_FOR, Ordering::Relaxed);
        outcome
    }

    pub fn is_busy(&self, now: Millis) -> bool {
        now < self.busy_until.load(Ordering::Relaxed)
    }
}

impl State {
    /// Writes nothing.
    pub fn new(env: Env, config: Config, log: Log, stored: &Records) -> Result<State> {
        Ok(State {
            id: stored.get(records::PIPELINE)?.unwrap_or_else(|| env.random.name()),
            workers: env.cpu.workers(config.memory),
            catalog: Catalog::new(config.routes(), stored)?,
            deployment: Mutex::default(),
            capture: CaptureStatus::new(),
            log_limit: config.log.max_size.into(),
            env,
            config,
            log,
        })
    }

    /// The owner of a source's table: that source, or the patterns of all that share it.
    pub fn owner(&self, source: &SourceCollection) -> Owner {
        let Some(table) = &source.options.into else { return self.identity(source) };
        Owner {
            source: self.catalog.rules.patterns_into(table),
            collection_uuid: String::new(),
            ..self.identity(source)
        }
    }

    /// A source as it is now.
    pub fn identity(&self, source: &SourceCollection) -> Owner {
        Owner {
            source: source.namespace.to_string(),
            deployment: self.deployment.lock().clone(),
            collection_uuid: source.uuid.lock().clone(),
        }
    }

    pub fn log_is_full(&self) -> bool {
        self.log.stored_bytes() >= self.log_limit.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_stream_is_busy_while_a_large_page_is_stored_and_for_a_moment_after() {
        let (capture, ended_at) = (CaptureStatus::new(), 5 * BUSY_FOR);
        assert!(!capture.is_busy(0));

        assert!(capture.storing_large_page(|| ended_at, async { capture.is_busy(ended_at - 1) }).await);

        assert!(capture.is_busy(ended_at + BUSY_FOR - 1));
        assert!(!capture.is_busy(ended_at + BUSY_FOR));
    }
}
