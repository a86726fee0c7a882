//! Decides what one source's change events mean for its rows.
//!
//! A lookup returns a document as it is now, which may be ahead of its event.
//! That is safe because every later change has an event of its own, with a
//! higher token: whatever a lookup gets wrong, one of those puts right.

use std::sync::atomic::{AtomicUsize, Ordering};

use foldhash::{HashMap, HashSet};

use super::recorder::{Recorder, When};
use crate::catalog::SourceCollection;
use crate::config::{Config, FullDocument};
use crate::error::Result;
use crate::log::frame::Operation;
use crate::model::raw::Doc;
use crate::model::token::Token;
use crate::source::event::{Event, Kind};
use crate::source::failure::is_gone;
use crate::source::request::{Query, Reading, can_filter, ids_in_one_lookup};
use crate::source::{Batch, Connection};
use crate::state::State;

pub struct ChangeEvent<'a> {
    pub event: &'a Event<'a>,
    pub token: Token,
    /// If this is a delete, its document may live on in another shard.
    pub may_be_move: bool,
}

impl<'a> ChangeEvent<'a> {
    fn operation(&self) -> Operation {
        if let Kind::Change(operation) = self.event.kind { operation } else { Operation::Update }
    }

    /// The `_id` element, type included.
    fn id(&self) -> &'a [u8] {
        self.event.document_key.element("_id").map_or(&[], |element| element.bytes)
    }

    fn needs_lookup(&self) -> bool {
        match self.operation() {
            Operation::Delete => self.may_be_move,
            _ => self.event.document.is_none(),
        }
    }
}

/// Bounds the documents that one commit holds in memory. Large documents make capture take fewer events at a time.
#[derive(Default)]
pub struct Budget {
    spent: AtomicUsize,
    pub unlimited: bool,
}

impl Budget {
    const BYTES: usize = 12 << 20;

    fn spend(&self, bytes: usize) -> bool {
        self.spent.fetch_add(bytes, Ordering::Relaxed) + bytes <= Self::BYTES || self.unlimited
    }

    pub fn is_ample(&self) -> bool {
        self.spent.load(Ordering::Relaxed) < Self::BYTES / 3
    }

    pub fn new(unlimited: bool) -> Self {
        Budget { unlimited, ..Budget::default() }
    }
}

pub struct Resolved<'t> {
    pub recorder: Recorder<'t>,
    /// Some row's old key is unknown, so only a snapshot can remove it.
    pub missing_pre_image: bool,
    /// The lookup found that the name now means another collection, or none.
    pub collection_gone: bool,
}

/// `None` if the documents exceed the budget.
pub async fn resolve<'t>(
    state: &State,
    server: &Connection,
    source: &'t SourceCollection,
    reading: &Reading,
    changes: &[ChangeEvent<'_>],
    budget: &Budget,
) -> Result<Option<Resolved<'t>>> {
    let mut asked = HashSet::default();
    let wanted = changes.iter().filter(|change| change.needs_lookup());
    let ids: Vec<_> = wanted
        .filter_map(|change| change.event.document_key.element("_id"))
        .filter(|id| asked.insert(id.bytes))
        .collect();
    if ids_in_one_lookup(&ids) < ids.len() {
        return Ok(None);
    }
    // The server looks a document up by its collection's name. Ours, by UUID, shows whether that was still this one.
    let server_looks_up = state.config.source.full_document == FullDocument::UpdateLookup;
    let has_server_lookup = server_looks_up && changes.iter().any(|change| change.operation() == Operation::Update);
    let mut batches: Vec<Batch> = Vec::new();
    let look_up = async {
        if ids.is_empty() && !has_server_lookup {
            return Ok(true);
        }
        let mut cursor = server.read(reading, Query::Ids(&ids)).await?;
        while let Some(batch) = cursor.next().await? {
            if !budget.spend(batch.reply().0.len()) {
                return Ok(false);
            }
            batches.push(batch);
        }
        Ok(true)
    };
    let collection_gone = match look_up.await {
        Ok(true) => false,
        Ok(false) => return Ok(None),
        Err(error) if is_gone(&error) => true,
        Err(error) => return Err(error),
    };

    let mut found: Vec<(&[u8], Doc<'_>)> =
        batches.iter().flat_map(Batch::documents).filter_map(|doc| Some((doc.element("_id")?.bytes, doc))).collect();
    found.sort_unstable_by_key(|(id, _)| *id);
    let answers = found.chunk_by(|a, b| a.0 == b.0).map(|same| (same[0].0, same)).collect();

    let mut rejected = HashSet::default();
    if let Some(query) = &source.options.filter {
        // A pre-image too large to filter may have a row, so it counts as kept.
        let in_events = changes
            .iter()
            .flat_map(|change| [change.event.document, change.event.pre_image.filter(|doc| can_filter(*doc))])
            .flatten();
        let documents: Vec<_> = in_events.chain(found.iter().map(|(_, doc)| *doc)).collect();
        let verdicts = server.apply_filter(reading, query, &documents).await?;
        rejected =
            documents.iter().zip(verdicts).filter(|(_, matches)| !matches).map(|(doc, _)| address(*doc)).collect();
    }
    let resolver = Resolver { source, answers, rejected, collection_gone, server_looks_up };
    Ok(state.env.cpu.block(|| resolver.record(&state.config, changes, budget)))
}

/// Tells one version of a document from another, while the replies are held.
fn address(doc: Doc<'_>) -> usize {
    doc.0.as_ptr().addr()
}

struct Resolver<'t, 'a> {
    source: &'t SourceCollection,
    /// By `_id`. Two shards may each have one.
    answers: HashMap<&'a [u8], &'a [(&'a [u8], Doc<'a>)]>,
    /// The documents that the filter leaves out.
    rejected: HashSet<usize>,
    collection_gone: bool,
    server_looks_up: bool,
}

/// What one event does.
#[derive(Default)]
struct Effect<'a> {
    upserts: Vec<Doc<'a>>,
    delete: Option<String>,
}

impl<'t, 'a> Resolver<'t, 'a> {
    fn keeps(&self, doc: Doc<'_>) -> bool {
        !self.rejected.contains(&address(doc))
    }

    fn record(&self, config: &Config, changes: &[ChangeEvent<'a>], budget: &Budget) -> Option<Resolved<'t>> {
        let mut resolved = Resolved {
            recorder: Recorder::new(self.source, config),
            missing_pre_image: false,
            collection_gone: self.collection_gone,
        };
        let effects: Vec<_> = changes.iter().map(|change| self.effect(change, &mut resolved)).collect();
        // Events that share one answer would repeat it. Only the last needs to carry it.
        let last_use: HashMap<usize, usize> = effects
            .iter()
            .enumerate()
            .flat_map(|(index, effect)| effect.upserts.iter().map(move |doc| (address(*doc), index)))
            .collect();
        let recorder = &mut resolved.recorder;
        for (index, (change, effect)) in changes.iter().zip(&effects).enumerate() {
            let when = When { token: change.token, changed_at: change.event.wall_time };
            let operation =
                if change.operation() == Operation::Delete { Operation::Update } else { change.operation() };
            if let Some(key) = &effect.delete {
                recorder.delete(when, key, change.event.document_key);
            }
            let mut silent = effect.delete.is_none() && change.needs_lookup() && self.source.options.filter.is_none();
            for doc in &effect.upserts {
                let repeated = last_use[&address(*doc)] != index;
                if repeated && self.source.options.history && !budget.spend(doc.0.len()) {
                    return None;
                }
                if !repeated || self.source.options.history {
                    recorder.upsert(operation, when, *doc);
                    silent = false;
                }
            }
            if silent {
                let key = recorder.key_of(change.event.pre_image.unwrap_or(change.event.document_key)).to_owned();
                recorder.without_document(operation, when, &key);
            }
        }
        Some(resolved)
    }

    fn effect(&self, change: &ChangeEvent<'a>, resolved: &mut Resolved<'_>) -> Effect<'a> {
        let (event, operation) = (change.event, change.operation());
        let key_fields = &self.source.options.key;
        let mut current: Vec<Doc<'a>> = match change.needs_lookup() {
            true => {
                self.answers.get(change.id()).into_iter().flat_map(|same| same.iter().map(|(_, doc)| *doc)).collect()
            }
            false if operation == Operation::Update && self.server_looks_up && self.collection_gone => Vec::new(),
            false => event.document.into_iter().collect(),
        };
        if key_fields.is_empty() && current.len() > 1 {
            resolved.recorder.duplicate_id();
            current.truncate(1);
        }
        let exists = !current.is_empty();
        current.retain(|doc| self.keeps(*doc));
        if operation == Operation::Insert || (key_fields.is_empty() && !current.is_empty()) {
            return Effect { upserts: current, delete: None };
        }

        let named_by_event = key_fields.is_empty()
            || (key_fields.iter().any(|field| field == "_id")
                && key_fields.iter().all(|field| event.document_key.path(field).is_some()));
        // Lookups skip versions, so a row can be there although the filter leaves out the version before this event.
        let needs_pre_image = !key_fields.is_empty() || self.source.options.history;
        let before = event.pre_image.filter(|_| needs_pre_image).or(named_by_event.then_some(event.document_key));
        let old_key = before.filter(|doc| self.keeps(*doc)).map(|doc| resolved.recorder.key_of(doc).to_owned());
        if let Some(same) = current.iter().find(|doc| Some(resolved.recorder.key_of(**doc)) == old_key.as_deref()) {
            return Effect { upserts: vec![*same], delete: None };
        }
        // Its key may be that of another document, which the filter does keep.
        let is_unfiltered = self.source.options.filter.is_some() && before.is_some_and(|doc| !can_filter(doc));
        resolved.missing_pre_image |= before.is_none() || (is_unfiltered && !named_by_event);
        match operation {
            Operation::Delete => Effect { upserts: Vec::new(), delete: old_key },
            // The event that removed the document, or its collection, is still to come.
            _ if !exists && (key_fields.is_empty() || self.collection_gone) => Effect::default(),
            _ => Effect { upserts: current, delete: old_key },
        }
    }
}
