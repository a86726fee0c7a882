//! Stores one page of the stream. Each commit holds a run of events and the token of the last.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use foldhash::HashMap;
use futures::{StreamExt, TryStreamExt};

use super::census;
use super::changes::{self, Budget, ChangeEvent};
use super::checkpoint::{Ordinals, SeenEvent};
use super::checkpointer::Checkpointer;
use super::collections::{Collections, life};
use super::reader::Page;
use crate::catalog::Reason;
use crate::error::Result;
use crate::log::Position;
use crate::model::Millis;
use crate::model::ids::SourceId;
use crate::model::raw::Doc;
use crate::model::token::{self, ClusterTime};
use crate::source::event::{Event, Kind};
use crate::source::failure::discontinuity;
use crate::source::request::Reading;
use crate::source::{Blob, Connection, Resume};

/// Collections whose lookups run at once.
const LOOKUPS: usize = 4;
/// Until the size of the documents is known. A lookup that exceeds its budget is wasted.
const FIRST_EVENTS_MAX: usize = 256;

pub struct Ingest {
    /// The digest of the open stream.
    pub stream: String,
    /// How many events go into one commit.
    events_max: usize,
}

/// Changes by their source and their collection's UUID.
type Grouped<'a> = BTreeMap<(SourceId, Option<&'a [u8]>), Vec<ChangeEvent<'a>>>;

impl Ingest {
    pub fn new() -> Ingest {
        Ingest { stream: String::new(), events_max: FIRST_EVENTS_MAX }
    }

    pub async fn store(
        &mut self,
        checkpointer: &mut Checkpointer,
        census: &mut census::Schedule,
        server: &Connection,
        page: &Page,
    ) -> Result<()> {
        let events = page.events()?;
        let mut rest = events.as_slice();
        while let Some(first) = rest.first() {
            let is_change = |event: &&Event<'_>| matches!(event.kind, Kind::Change(_));
            let changes = rest.iter().take(self.events_max).take_while(is_change).count();
            if changes == 0 {
                store_life_event(checkpointer, census, server, first)?;
            } else if !self.store_changes(checkpointer, census, server, &rest[..changes]).await? {
                self.events_max = (changes / 4).max(1);
                continue;
            }
            let (stored, later) = rest.split_at(changes.max(1));
            rest = later;
            note_evidence(checkpointer, stored);
            let last = &stored[stored.len() - 1];
            self.move_to(checkpointer, last.resume_token, last.time, last.kind == Kind::Invalidate);
            if !rest.is_empty() {
                let position = position(checkpointer, server, last.time - 1, last.wall_time);
                checkpointer.commit(server, Some(position)).await?;
            }
        }

        let checkpoint = &checkpointer.checkpoint;
        let is_invalidated = checkpoint.resume.as_ref().is_some_and(|resume| resume.is_invalidate);
        if let Some((token, time)) = page.post_batch_token()
            // Only `startAfter` takes an invalidate's token, and the server repeats it until it has passed that time.
            && !(is_invalidated && time <= checkpoint.time)
        {
            self.move_to(checkpointer, token, time, false);
        }
        let complete_through = page.complete_through().unwrap_or(0);
        if let Some(census) = census.reached(complete_through) {
            compare(checkpointer, census)?;
        }
        let wall_time = events.last().map_or(0, |event| event.wall_time);
        let position = position(checkpointer, server, complete_through, wall_time);
        checkpointer.commit(server, Some(position)).await
    }

    fn move_to(&self, checkpointer: &mut Checkpointer, token: Doc<'_>, time: ClusterTime, is_invalidate: bool) {
        let checkpoint = &mut checkpointer.checkpoint;
        if checkpoint.resume.as_ref().is_none_or(|known| known.token.0 != token.0) {
            checkpointer.state.capture.note_progress();
        }
        checkpoint.resume = Some(Resume { token: Blob(token.0.to_vec()), is_invalidate, stream: self.stream.clone() });
        checkpoint.time = time;
    }

    /// Adds a run of document changes to the pending write. False if their documents are too many bytes.
    async fn store_changes(
        &mut self,
        Checkpointer { state, checkpoint, collections, .. }: &mut Checkpointer,
        census: &mut census::Schedule,
        server: &Connection,
        events: &[Event<'_>],
    ) -> Result<bool> {
        // Counted on a copy, since a failed lookup means reading these events again.
        let mut ordinals = checkpoint.ordinals.clone();
        let followed = events.iter().filter(|event| event.time > checkpoint.began_after);
        let grouped = group(collections, &mut ordinals, server.is_sharded(), followed)?;

        let after = events.last().map_or(0, |event| event.time);
        let mut lookups = Vec::new();
        for ((id, uuid), changes) in &grouped {
            let tracked = collections.get(*id);
            let Some(mut identity) = tracked.stored.identity.clone() else { continue };
            identity.uuid = uuid.map_or(identity.uuid, |uuid| Blob(uuid.to_vec()));
            let reading = Reading { namespace: tracked.stored.namespace.clone(), identity, after };
            lookups.push((tracked.source.clone(), reading, changes));
        }
        let budget = Budget::new(events.len() == 1);
        let resolving: Vec<_> = lookups
            .iter()
            .map(|(source, reading, changes)| changes::resolve(state, server, source, reading, changes, &budget))
            .collect();
        let resolved: Vec<_> = futures::stream::iter(resolving).buffered(LOOKUPS).try_collect().await?;
        let Some(resolved) = resolved.into_iter().collect::<Option<Vec<_>>>() else { return Ok(false) };

        for ((source, ..), resolved) in lookups.iter().zip(resolved) {
            collections.append(source.id, resolved.recorder.finish());
            // An event should tell where it went, but some versions move a collection without one.
            if resolved.collection_gone {
                census.hasten();
            }
            if resolved.missing_pre_image && after > collections.get(source.id).stored.since.time {
                tracing::warn!(
                    "{}: a change has no pre-image, so its old key is unknown (hint: keep pre-images for longer)",
                    source.namespace
                );
                collections.make_due(source.id, Reason::MissingPreImage);
            }
        }
        checkpoint.ordinals = ordinals;
        if budget.is_ample() {
            self.events_max = self.events_max.saturating_mul(2);
        }
        Ok(true)
    }
}

/// Gives each change its source and its token. Leaves out those that the log has, and those of an earlier life.
fn group<'a>(
    collections: &mut Collections,
    ordinals: &mut Ordinals,
    is_sharded: bool,
    events: impl Iterator<Item = &'a Event<'a>>,
) -> Result<Grouped<'a>> {
    // For each name and UUID, its source and whether that is known to follow this life of the collection.
    let mut sources: HashMap<_, Option<(SourceId, bool)>> = HashMap::default();
    let mut grouped = Grouped::new();
    for event in events {
        let source = match sources.entry((event.ns.0, event.uuid)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(collections.source_of_change(event)?.map(|id| (id, false))),
        };
        let Some((id, is_followed)) = source else { continue };
        if is_sharded && event.has_shard_key() {
            collections.note_shard_key(*id);
        }
        *is_followed = *is_followed || life::follows(collections, *id, event);
        if let Some(token) = ordinals.next(*id, event.time).filter(|_| *is_followed) {
            let may_be_move = is_sharded && collections.may_be_move(*id, event);
            grouped.entry((*id, event.uuid)).or_default().push(ChangeEvent { event, token, may_be_move });
        }
    }
    Ok(grouped)
}

fn store_life_event(
    Checkpointer { checkpoint, collections, .. }: &mut Checkpointer,
    census: &mut census::Schedule,
    server: &Connection,
    event: &Event<'_>,
) -> Result<()> {
    if event.time <= checkpoint.began_after {
        return Ok(());
    }
    if event.kind == Kind::Unknown && event.ns.get("coll").is_none() {
        return Err(discontinuity("MongoDB sent an event of an unknown type, which may concern any collection"));
    }
    life::apply(collections, &mut checkpoint.ordinals, event);
    // A shard drops its copy of a collection that has moved, and some versions show that as a drop.
    if server.is_sharded() && event.kind == Kind::Drop {
        census.hasten();
    }
    Ok(())
}

/// Compares what the stream has told with a census that it has reached.
fn compare(Checkpointer { checkpoint, collections, .. }: &mut Checkpointer, census: census::Census) -> Result<()> {
    if census.shows_new_config_shard(checkpoint.shards.as_ref()) {
        return Err(discontinuity("the config servers have become a shard, whose changes an open stream misses"));
    }
    collections.reconcile(&census);
    checkpoint.shards = census.shards.or(checkpoint.shards.take());
    Ok(())
}

/// Keeps the last of these events that a stream on its collection would show again.
fn note_evidence(Checkpointer { checkpoint, collections, .. }: &mut Checkpointer, events: &[Event<'_>]) {
    let seen = |event: &Event<'_>| {
        let id = [event.ns, event.renamed_to].into_iter().find_map(|ns| collections.source_of(ns, event))?;
        let namespace = collections.get(id).stored.namespace.clone();
        Some(SeenEvent { namespace, time: event.time, wall_time: event.wall_time })
    };
    let lasts = |event: &&Event<'_>| matches!(event.kind, Kind::Change(_) | Kind::Create | Kind::Drop | Kind::Rename);
    if let Some(event) = events.iter().rev().filter(lasts).find_map(seen) {
        checkpoint.evidence.event = Some(event);
    }
}

/// Where a log stands that is complete through `time`. No time counts that MongoDB's clock has yet to reach.
fn position(checkpointer: &Checkpointer, server: &Connection, time: ClusterTime, wall_time: Millis) -> Position {
    let state = &checkpointer.state;
    let caught_up_at = server.fresh_through(time);
    if caught_up_at.is_some() {
        state.capture.note_progress();
    }
    let known = [checkpointer.checkpoint.through, token::millis(time), wall_time].into_iter().chain(caught_up_at);
    Position { time, through: known.filter(|time| !state.log.clock().is_future(*time)).max().unwrap_or(0) }
}
