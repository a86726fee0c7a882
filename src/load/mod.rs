//! Loading: one lane for each table and destination, each with its own three stages.
//!
//! A lane builds batches from the log, uploads them and merges them. The `planner` decides each step, and the
//! lane's `driver` runs it. The stages meet only in the lane's durable progress, and no lane waits for another.
//!
//! Locks that are held across a wait are taken in this order:
//!
//! 1. a lane's `tables`, by whoever inspects or changes its stored tables; tenants share theirs
//! 2. a destination's merge slot, or the memory for builds
//! 3. `naming`, or a table's lock on its schema
//! 4. `rewinding`, or a destination's rows of `_skippr_tables`
//! 5. a lane's `updating`, around one commit of its progress

pub mod alteration;
mod apply;
mod build;
mod driver;
mod indexes;
pub mod inspect;
mod lane;
mod losses;
mod merge;
mod naming;
mod notes;
mod pauses;
mod phase;
mod planner;
mod prepare;
mod privacy;
mod progress;
pub mod publisher;
mod registry;
pub mod replay;
pub mod retention;
mod retries;
pub mod salvage;
mod shares;
mod spool;
mod standing;
mod target;
mod tenancy;
mod upload;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

pub use self::lane::Lane;
pub use self::notes::{context, forget_notes};
pub use self::pauses::Order;
use self::pauses::Pauses;
use self::retries::{Attendance, Audience};
pub use self::standing::{Standing, registration};
pub use self::target::Target;
use crate::catalog::Route;
use crate::destination::Destination;
use crate::env::Instant;
use crate::error::Result;
use crate::log::Write;
use crate::log::records::{self, Records};
use crate::state::State;

/// What all lanes share.
struct Shared {
    targets: Vec<Arc<Target>>,
    /// Bounds the log bytes that all builds hold in memory.
    build_memory: Arc<Semaphore>,
    naming: tokio::sync::Mutex<()>,
    /// Trimming writes. A lane reads while it goes back to frames that might be trimmed.
    rewinding: tokio::sync::RwLock<()>,
    hurries: AtomicUsize,
    /// Always what is on disk.
    pauses: Mutex<Pauses>,
    ordering: tokio::sync::Mutex<()>,
    audience: Arc<Audience>,
}

impl Shared {
    fn is_hurried(&self) -> bool {
        self.hurries.load(Ordering::SeqCst) > 0
    }
}

pub struct Loader {
    pub state: Arc<State>,
    shared: Arc<Shared>,
    /// The lanes of each of the catalog's routes, in its order.
    lanes: Mutex<Vec<Vec<Arc<Lane>>>>,
}

/// While one of these lives, lanes do not wait for their interval.
pub struct Hurry(Arc<Shared>);

impl Drop for Hurry {
    fn drop(&mut self) {
        self.0.hurries.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Loader {
    /// `destinations` are in the configuration's order.
    pub fn new(state: Arc<State>, stored: &Records, destinations: Vec<Box<dyn Destination>>) -> Result<Loader> {
        let mut targets = Vec::new();
        for ((name, settings), destination) in state.config.destinations.iter().zip(destinations) {
            targets.push(Arc::new(Target::new(name, settings, destination.into(), stored, state.workers)?));
        }
        let shared = Arc::new(Shared {
            targets,
            build_memory: Arc::new(Semaphore::new(state.workers * build::SHARES as usize)),
            naming: Default::default(),
            rewinding: Default::default(),
            hurries: AtomicUsize::new(0),
            pauses: Mutex::new(stored.get(records::PAUSES)?.unwrap_or_default()),
            ordering: Default::default(),
            audience: Arc::default(),
        });
        let loader = Loader { state, shared, lanes: Mutex::default() };
        loader.add_lanes(stored)?;
        Ok(loader)
    }

    /// Gives each route that has none its lanes.
    fn add_lanes(&self, stored: &Records) -> Result<()> {
        let mut lanes = self.lanes.lock();
        for route in self.state.catalog.routes().iter().skip(lanes.len()) {
            let mut of_route = Vec::new();
            for target in self.targets().iter().filter(|target| route.destinations.contains(&target.name)) {
                let lane = Arc::new(Lane::new(&self.state, &self.shared, target, route, stored)?);
                target.add_lane(&lane);
                of_route.push(lane);
            }
            lanes.push(of_route);
        }
        Ok(())
    }

    fn add_new_lanes(&self) {
        if let Err(error) = self.add_lanes(&Records::default()) {
            self.state.log.fail(error);
        }
    }

    pub fn targets(&self) -> &[Arc<Target>] {
        &self.shared.targets
    }

    /// Every lane by destination, including those of collections that capture has only just found.
    pub fn lanes(&self) -> Vec<Arc<Lane>> {
        self.add_new_lanes();
        self.targets().iter().flat_map(|target| target.lanes()).collect()
    }

    pub fn lanes_of(&self, destination: Option<&str>, routes: &[Arc<Route>]) -> Vec<Arc<Lane>> {
        let mut lanes = self.lanes();
        lanes.retain(|lane| destination.is_none_or(|name| lane.target.name == name));
        lanes.retain(|lane| routes.iter().any(|route| route.id == lane.id));
        lanes
    }

    pub fn hurry(&self) -> Hurry {
        self.shared.hurries.fetch_add(1, Ordering::SeqCst);
        self.lanes().iter().for_each(|lane| lane.wake());
        Hurry(self.shared.clone())
    }

    /// Pauses or resumes lanes, durably. Returns once no merge is under way in a paused one.
    pub async fn follow(&self, order: Order) -> Result<()> {
        let _ordering = self.shared.ordering.lock().await;
        let (mut pauses, mut write) = (self.shared.pauses.lock().clone(), Write::default());
        pauses.add(order);
        write.put(records::PAUSES, &pauses);
        self.state.log.commit(write).await?;
        let were_paused: Vec<_> = self.lanes().into_iter().filter(|lane| lane.is_paused()).collect();
        *self.shared.pauses.lock() = pauses;
        for lane in were_paused.iter().filter(|lane| !lane.is_paused()) {
            // Its time of standing still must not count against it now.
            lane.pace.lock().moved_at = Instant::now();
            lane.wake();
        }
        for lane in self.lanes().iter().filter(|lane| lane.is_paused()) {
            drop(lane.tables.lock().await);
        }
        Ok(())
    }

    /// For a command that waits for the lanes.
    pub fn attend(&self) -> Attendance {
        self.shared.audience.join()
    }

    /// Drives the `wanted` lanes and each destination's publisher, until it is dropped.
    pub async fn run(self: Arc<Self>, wanted: impl Fn(&Lane) -> bool) {
        spool::clear_all(&self.state, &self.lanes());
        indexes::clear_unused(&self.state, &self.lanes());
        let mut tasks = JoinSet::new();
        for target in self.targets() {
            tasks.spawn(publisher::run(self.state.clone(), target.clone(), self.shared.clone()));
        }
        tasks.spawn(publisher::keep_freshness_true(self.clone()));
        let mut routes_started = 0;
        loop {
            let routes_seen = self.state.catalog.grown.seen();
            self.add_new_lanes();
            for of_route in &self.lanes.lock()[routes_started..] {
                for lane in of_route.iter().filter(|lane| wanted(lane)) {
                    tasks.spawn(driver::drive(lane.clone()));
                }
                routes_started += 1;
            }
            tokio::select! {
                biased;
                Some(ended) = tasks.join_next() => ended.unwrap_or_else(driver::resume_panic),
                () = self.state.catalog.grown.raised_since(routes_seen) => {}
            }
        }
    }
}
