//! Which columns some documents add to a table, and which they widen.

use super::index::{FieldIndex, PathIndex, Trail, each_field};
use super::number::Number;
use super::raw::{Doc, Element, Value};
use super::schema::Schema;
use super::types::{ColumnType, Evidence};

/// A longer field gets no column, since `_skippr_tables` must be able to name every column's field.
const FIELD_BYTES_MAX: usize = 1024;

struct Candidate {
    field: String,
    path: Vec<String>,
    evidence: Evidence,
}

/// For one stored table's own columns.
pub struct Inference<'s> {
    before: &'s Schema,
    fields: FieldIndex,
    paths: PathIndex,
    looks_inside: bool,
    /// How many columns may be added.
    room: usize,
    /// In the order in which they were met.
    candidates: Vec<Candidate>,
    nested_candidates: usize,
    /// Per column, the numbers that a BIGINT cannot hold.
    fractions: Vec<Vec<Number>>,
    beyond_double: Vec<bool>,
}

impl<'s> Inference<'s> {
    pub fn new(before: &'s Schema, columns_max: usize) -> Self {
        let paths = PathIndex::new(before);
        Inference {
            before,
            fields: FieldIndex::new(before),
            looks_inside: before.rules.has_paths() || !paths.is_empty(),
            paths,
            room: columns_max.saturating_sub(before.columns.len()),
            candidates: Vec::new(),
            nested_candidates: 0,
            fractions: vec![Vec::new(); before.columns.len()],
            beyond_double: before.columns.iter().map(|column| column.beyond_double).collect(),
        }
    }

    /// Takes in a document, or an array's element.
    #[inline]
    pub fn see(&mut self, value: Value<'_>) {
        each_field(
            value,
            #[inline(always)]
            |Element { name, value, .. }| {
                if value.is_null() || matches!(value, Value::Malformed(_)) {
                    return;
                }
                if let Some(column) = self.fields.find(name).or_else(|| self.add_field(name)) {
                    self.see_in(column, value);
                }
                if self.looks_inside
                    && let Value::Document(doc) = value
                {
                    self.see_inside(name, doc);
                }
            },
        );
    }

    #[inline(always)]
    fn see_in(&mut self, column: usize, value: Value<'_>) {
        match self.before.columns.get(column) {
            None => self.candidates[column - self.before.columns.len()].evidence.add(value),
            Some(known)
                if known.kind == ColumnType::Bigint
                    && let Some(number) = Number::of(value) =>
            {
                match number.to_bigint() {
                    Some(integer) => self.beyond_double[column] |= Number::Integer(integer).to_double().is_none(),
                    None => self.fractions[column].push(number),
                }
            }
            Some(_) => {}
        }
    }

    fn see_inside(&mut self, name: &[u8], doc: Doc<'_>) {
        let rules = &self.before.rules;
        if !self.paths.has_columns_in_field(name) && !rules.looks_into(&String::from_utf8_lossy(name)) {
            return;
        }
        Trail::default().walk(name, doc, &mut |trail, Element { value, .. }| {
            let is_document = matches!(value, Value::Document(_));
            let is_wanted = !is_document || rules.columns.contains_key(&trail.dotted());
            if is_wanted
                && !value.is_null()
                && let Some(column) = self.paths.find(trail).or_else(|| self.add_path(trail))
            {
                self.see_in(column, value);
            }
            is_document && (self.paths.has_columns_in(trail) || rules.looks_into(&trail.dotted()))
        });
    }

    #[cold]
    fn add_field(&mut self, name: &[u8]) -> Option<usize> {
        let field = str::from_utf8(name).ok().filter(|field| field.len() <= FIELD_BYTES_MAX)?;
        let rules = &self.before.rules;
        let is_wanted = !rules.is_document || field == "_id" || rules.columns.contains_key(field);
        if !is_wanted || self.candidates.len() - self.nested_candidates >= self.room {
            return None;
        }
        self.fields.push(Some(name));
        Some(self.add(field.to_owned(), Vec::new()))
    }

    #[cold]
    fn add_path(&mut self, trail: &Trail) -> Option<usize> {
        if self.nested_candidates >= self.room {
            return None;
        }
        let (field, rules) = (trail.dotted(), &self.before.rules);
        let is_asked_for = rules.columns.contains_key(&field) && self.before.pinned_column(&field).is_none();
        if field.len() > FIELD_BYTES_MAX || !(is_asked_for || rules.flattens(&field)) {
            return None;
        }
        let path = trail.names()?;
        self.fields.push(None);
        self.paths.add(&path, self.before.columns.len() + self.candidates.len());
        self.nested_candidates += 1;
        Some(self.add(field, path))
    }

    fn add(&mut self, field: String, path: Vec<String>) -> usize {
        self.candidates.push(Candidate { field, path, evidence: Evidence::default() });
        self.before.columns.len() + self.candidates.len() - 1
    }

    /// Brings a copy of the earlier schema up to what has been seen.
    pub fn apply(mut self, schema: &mut Schema) {
        for (place, numbers) in self.fractions.iter().enumerate() {
            let is_pinned = self.before.is_pinned(&self.before.columns[place]);
            let column = &mut schema.columns[place];
            column.beyond_double = self.beyond_double[place];
            if !numbers.is_empty() && !is_pinned {
                column.kind = widened(numbers, !column.beyond_double).unwrap_or(column.kind);
            }
        }
        // A nested value that has no column is still in its JSON, so top-level fields get the room first.
        let mut nested_room = self.room - (self.candidates.len() - self.nested_candidates);
        self.candidates.retain(|candidate| {
            let has_room = candidate.path.is_empty() || nested_room > 0;
            nested_room -= usize::from(has_room && !candidate.path.is_empty());
            has_room
        });
        let mut taken = schema.taken_names();
        for Candidate { field, path, evidence } in self.candidates {
            let kind = evidence.column_type();
            let column = schema.add(&mut taken, field, path, kind);
            column.beyond_double = kind == ColumnType::Bigint && evidence.widened(true) != Some(ColumnType::Double);
        }
    }
}

/// The type that holds the most of `numbers`, if any holds one.
fn widened(numbers: &[Number], stored_fit_double: bool) -> Option<ColumnType> {
    let fits = |kind, number: &Number| match kind {
        ColumnType::Decimal(precision, scale) => number.to_decimal(precision, scale).is_some(),
        _ => number.to_double().is_some(),
    };
    let for_these = |numbers: &mut dyn Iterator<Item = &Number>| {
        let mut evidence = Evidence::default();
        numbers.for_each(|number| evidence.add_number(*number));
        evidence.widened(stored_fit_double)
    };
    let candidates = [
        for_these(&mut numbers.iter()),
        for_these(&mut numbers.iter().filter(|number| {
            number.digits().is_some_and(|digits| digits.whole_digits() <= 29 && digits.exponent >= -19)
        })),
        stored_fit_double.then_some(ColumnType::Double),
    ];
    let held = |kind| numbers.iter().filter(|number| fits(kind, number)).count();
    candidates
        .into_iter()
        .flatten()
        .map(|kind| (held(kind), kind))
        .filter(|(held, _)| *held > 0)
        .rev()
        .max_by_key(|(held, _)| *held)
        .map(|(_, kind)| kind)
}
