//! Turns one document into one row.
//!
//! Every value ends in its column or in the rescued object. None is dropped,
//! rounded or cut.

use std::ops::Range;

use super::index::{FieldIndex, PathIndex, Trail, each_field};
use super::json::{self, DATES};
use super::limits::Limits;
use super::number::Number;
use super::parse::{Parse, Parsed};
use super::raw::{Doc, Element, Value, write_hex};
use super::schema::{Schema, WHOLE};
use super::types::ColumnType;

/// The rescued field that points to a document too large for its row.
pub const DOCUMENT_POINTER: &str = "$document";
/// Values up to this size stay in a row that is too large.
const SMALL_VALUE_BYTES: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cell<'a> {
    Null,
    /// UTF-8 text, JSON text or binary, as the column's type says.
    Bytes(&'a [u8]),
    /// A BIGINT, or a TIMESTAMP in microseconds.
    Integer(i64),
    Double(f64),
    /// Without its point.
    Decimal(i128),
    Boolean(bool),
}

impl<'a> Cell<'a> {
    /// Empty unless it holds text.
    pub fn text(self) -> std::borrow::Cow<'a, str> {
        if let Cell::Bytes(bytes) = self { String::from_utf8_lossy(bytes) } else { "".into() }
    }
}

#[derive(Clone)]
enum Slot {
    Absent,
    Fixed(Cell<'static>),
    Bytes(Range<usize>),
}

/// A reusable row of one schema.
pub struct Row {
    kinds: Vec<ColumnType>,
    /// By column: its conversion, and whether a nested document may go into it.
    asked: Vec<(Option<Parse>, bool)>,
    index: FieldIndex,
    paths: PathIndex,
    /// The column for the whole document, if the layout has one.
    whole: Option<usize>,
    limits: Limits,
    slots: Vec<Slot>,
    bytes: Vec<u8>,
    rescued: Vec<u8>,
    rescued_names: foldhash::HashSet<String>,
}

impl Row {
    pub fn new(schema: &Schema, limits: Limits) -> Self {
        let asked = |column| (schema.pin(column).and_then(|pin| pin.parse), schema.pin(column).is_some());
        Row {
            kinds: schema.columns.iter().map(|column| column.kind).collect(),
            asked: schema.columns.iter().map(asked).collect(),
            index: FieldIndex::new(schema),
            paths: PathIndex::new(schema),
            whole: schema.columns.iter().position(|column| column.is_whole_document() && schema.rules.is_document),
            limits,
            slots: vec![Slot::Absent; schema.columns.len()],
            bytes: Vec::new(),
            rescued: Vec::new(),
            rescued_names: Default::default(),
        }
    }

    /// Replaces the row with `doc`.
    pub fn fill(&mut self, doc: Doc<'_>) {
        self.spread(Value::Document(doc));
        if let Some(column) = self.whole {
            self.place(column, &Element { name: WHOLE.as_bytes(), value: Value::Document(doc), bytes: &[] });
        }
        self.close_rescued();
    }

    /// Replaces the row with an array's element, or with the `_id` of a delete. An empty document gives NULLs.
    pub fn fill_element(&mut self, value: Value<'_>) {
        self.spread(value);
        self.close_rescued();
    }

    fn spread(&mut self, value: Value<'_>) {
        self.slots.fill(Slot::Absent);
        self.bytes.clear();
        self.rescued.clear();
        self.rescued_names.clear();
        each_field(
            value,
            #[inline(always)]
            |element| match self.index.find(element.name).filter(|&column| matches!(self.slots[column], Slot::Absent)) {
                _ if element.value.is_null() => {}
                Some(column) => self.place(column, &element),
                None if self.whole.is_some() => {}
                None => self.rescue(&element),
            },
        );
        if !self.paths.is_empty() {
            self.spread_nested(value);
        }
    }

    fn spread_nested(&mut self, value: Value<'_>) {
        let (paths, mut trail) = (std::mem::take(&mut self.paths), Trail::default());
        each_field(value, |field| {
            let Some(doc) = field.value.document().filter(|_| paths.has_columns_in_field(field.name)) else { return };
            trail.walk(field.name, doc, &mut |trail, Element { value, .. }| {
                let is_document = matches!(value, Value::Document(_));
                let takes = |column: &usize| {
                    matches!(self.slots[*column], Slot::Absent) && (!is_document || self.asked[*column].1)
                };
                if let Some(column) = paths.find(trail).filter(takes).filter(|_| !value.is_null())
                    && !self.put(column, &value)
                {
                    self.rescue(&Element { name: trail.dotted().as_bytes(), value, bytes: &[] });
                }
                is_document && paths.has_columns_in(trail)
            });
        });
        self.paths = paths;
    }

    fn close_rescued(&mut self) {
        if !self.rescued.is_empty() {
            self.rescued.push(b'}');
        }
    }

    #[inline(always)]
    fn place(&mut self, column: usize, element: &Element<'_>) {
        if !self.put(column, &element.value) {
            self.rescue(element);
        }
    }

    /// False if the value does not fit, which leaves the column NULL.
    #[inline(always)]
    fn put(&mut self, column: usize, value: &Value<'_>) -> bool {
        let start = self.bytes.len();
        if self.fit(column, value).is_some() {
            return true;
        }
        self.bytes.truncate(start);
        self.set(column, Cell::Null);
        self.convert(column, value).is_some()
    }

    #[inline(always)]
    fn set(&mut self, column: usize, cell: Cell<'static>) {
        self.slots[column] = Slot::Fixed(cell);
    }

    #[cold]
    fn convert(&mut self, column: usize, value: &Value<'_>) -> Option<()> {
        match self.asked[column].0?.apply(*value, self.kinds[column])? {
            Parsed::Number(number) => self.fit_number(column, number)?,
            Parsed::Boolean(flag) => self.set(column, Cell::Boolean(flag)),
            Parsed::Micros(micros) => self.set(column, Cell::Integer(micros)),
        }
        Some(())
    }

    #[inline(always)]
    fn fit_number(&mut self, column: usize, number: Number) -> Option<()> {
        match self.kinds[column] {
            ColumnType::Bigint => self.set(column, Cell::Integer(number.to_bigint()?)),
            ColumnType::Decimal(precision, scale) => {
                let is_held = |unscaled: &i128| self.limits.holds_decimal(precision, *unscaled);
                self.set(column, Cell::Decimal(number.to_decimal(precision, scale).filter(is_held)?));
            }
            _ => self.set(column, Cell::Double(number.to_double()?)),
        }
        Some(())
    }

    /// Each case sets the column itself, since returning its cell would take longer than making it.
    #[inline(always)]
    fn fit(&mut self, column: usize, value: &Value<'_>) -> Option<()> {
        match (self.kinds[column], value) {
            (ColumnType::Bigint | ColumnType::Double | ColumnType::Decimal(..), _) => {
                self.fit_number(column, Number::of(*value)?)?;
            }
            (ColumnType::Boolean, Value::Bool(flag)) => self.set(column, Cell::Boolean(*flag)),
            (ColumnType::Timestamp, Value::Date(millis)) if DATES.contains(millis) => {
                self.set(column, Cell::Integer(millis * 1000));
            }
            (kind, _) => {
                let start = self.bytes.len();
                self.write(kind, value)?;
                self.slots[column] = Slot::Bytes(start..self.bytes.len());
            }
        }
        Some(())
    }

    /// Appends the value as a column of this type holds it: as text, JSON or binary.
    #[inline(always)]
    fn write(&mut self, kind: ColumnType, value: &Value<'_>) -> Option<()> {
        let (out, limits) = (&mut self.bytes, &self.limits);
        match (kind, value) {
            (ColumnType::Binary, Value::Binary(_, bytes)) if bytes.len() <= limits.binary_bytes => {
                out.extend_from_slice(bytes);
            }
            (ColumnType::Json, _) => json::Writer { out, limits }.plain(*value).ok()?,
            (ColumnType::String, Value::String(text) | Value::Symbol(text)) if limits.holds_text(text) => {
                out.extend_from_slice(text);
            }
            (ColumnType::String, Value::ObjectId(id)) => write_hex(out, *id),
            (ColumnType::String, Value::Binary(..)) => json::write_uuid(out, value.uuid()?),
            (ColumnType::String, Value::Bool(flag)) => out.extend_from_slice(if *flag { b"true" } else { b"false" }),
            (ColumnType::String, Value::Date(millis)) if DATES.contains(millis) => json::write_date(out, *millis),
            (ColumnType::String, _) => Number::of(*value)?.write(out),
            _ => return None,
        }
        Some(())
    }

    #[cold]
    fn rescue(&mut self, element: &Element<'_>) {
        let limits = &self.limits;
        // A name that JSON cannot hold travels inside the value.
        let alone;
        let (field, value) = match str::from_utf8(element.name) {
            Ok(field) if field.len() < limits.name_bytes / 2 || element.bytes.is_empty() => (field, element.value),
            _ => {
                alone = element.alone();
                ("$unnamed", Value::Document(Doc(&alone)))
            }
        };
        let mut name = field.to_owned();
        let mut number = self.rescued_names.len();
        while !self.rescued_names.insert(name.clone()) {
            number += 1;
            name = format!("{field}#{number}");
        }
        self.rescued.push(if self.rescued.is_empty() { b'{' } else { b',' });
        json::write_string(&mut self.rescued, name.as_bytes());
        self.rescued.push(b':');
        json::Writer { out: &mut self.rescued, limits }.canonical(value);
    }

    /// The document's columns, in the schema's order.
    pub fn cells(&self) -> impl Iterator<Item = Cell<'_>> {
        self.slots.iter().map(|slot| match slot {
            Slot::Absent => Cell::Null,
            Slot::Fixed(cell) => *cell,
            Slot::Bytes(range) => Cell::Bytes(&self.bytes[range.clone()]),
        })
    }

    pub fn rescued(&self) -> Cell<'_> {
        if self.rescued.is_empty() { Cell::Null } else { Cell::Bytes(&self.rescued) }
    }

    pub fn rescued_names(&self) -> impl Iterator<Item = &str> {
        self.rescued_names.iter().map(String::as_str)
    }

    /// Whether some JSON value is longer than the destination's longest string.
    pub fn has_long_json(&self) -> bool {
        self.limits.string_bytes.is_some_and(|bytes_max| {
            let long = |cell| matches!(cell, Cell::Bytes(bytes) if bytes.len() > bytes_max);
            long(self.rescued()) || self.cells().any(long)
        })
    }

    pub fn is_too_large(&self) -> bool {
        let limits = &self.limits;
        // Text grows when it is escaped, and binary doubles as hex.
        let written = |(cell, kind): (Cell<'_>, &ColumnType)| match (cell, kind) {
            (Cell::Bytes(bytes), ColumnType::String) => {
                bytes.iter().map(|byte| if matches!(byte, ..0x20 | b'"' | b'\\') { 6 } else { 1 }).sum()
            }
            (Cell::Bytes(bytes), ColumnType::Binary) => 2 * bytes.len(),
            (Cell::Bytes(bytes), _) => bytes.len(),
            _ => 0,
        };
        6 * (self.bytes.len() + self.rescued.len()) > limits.row_bytes
            && self.rescued.len() + self.cells().zip(&self.kinds).map(written).sum::<usize>() > limits.row_bytes
    }

    /// Gives up the row's large values for a pointer to the whole document.
    pub fn point_to(&mut self, url: &str) {
        for slot in &mut self.slots {
            if matches!(slot, Slot::Bytes(range) if range.len() > SMALL_VALUE_BYTES) {
                *slot = Slot::Absent;
            }
        }
        self.rescued = serde_json::json!({ DOCUMENT_POINTER: url }).to_string().into_bytes();
        self.rescued_names = [DOCUMENT_POINTER.to_owned()].into_iter().collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::arbitrary;
    use crate::model::projection::Projection;

    #[test]
    fn every_value_is_in_its_column_or_rescued_and_stays_there_as_the_schema_grows() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut schema = Schema::default();
            let mut earlier: Vec<(Vec<u8>, Vec<String>)> = Vec::new();
            for _ in 0..30 {
                let document: bson::Document =
                    (0..3).map(|_| (rng.char('a'..='f').to_string(), arbitrary::value(&mut rng, 2))).collect();
                let bytes = document.to_vec().unwrap();
                schema = schema.after([Doc(&bytes)].into_iter(), 4);
                let mut row = Row::new(&schema, Limits::NONE);
                let rescued_of = |row: &mut Row, bytes: &[u8]| {
                    row.fill(Doc(bytes));
                    let Cell::Bytes(text) = row.rescued() else { return Vec::new() };
                    json::parse::<serde_json::Map<_, _>>(text).unwrap().keys().cloned().collect::<Vec<String>>()
                };
                let rescued = rescued_of(&mut row, &bytes);
                for element in Doc(&bytes).elements().filter(|element| !element.value.is_null()) {
                    let field = str::from_utf8(element.name).unwrap();
                    let in_column = schema
                        .columns
                        .iter()
                        .zip(row.cells())
                        .any(|(column, cell)| column.field == field && cell != Cell::Null);
                    assert_ne!(in_column, rescued.iter().any(|name| name == field), "seed {seed}");
                }
                earlier.push((bytes, rescued));
                for (bytes, rescued) in &earlier {
                    let now = rescued_of(&mut row, bytes);
                    assert!(
                        now.iter().all(|name| rescued.contains(name)),
                        "seed {seed}: a stored value no longer fits"
                    );
                }
            }
        }
    }

    #[test]
    fn a_destinations_own_limits_rescue_a_long_name_and_a_decimal_beyond_64_bits() {
        let limits = Limits { name_bytes: 20, narrow_decimal_digits: 19, ..Limits::NONE };
        let mut schema = Schema::default();
        let pins = [("n", ColumnType::Decimal(19, 1)), ("j", ColumnType::Json)];
        let columns = pins.map(|(field, kind)| (field.to_owned(), kind.into())).into();
        schema.configure(&Projection { columns, ..Projection::default() }).unwrap();
        let rescued = |number: i64, name_bytes| {
            let mut row = Row::new(&schema, limits);
            row.fill(Doc(&bson::doc! { "n": number, "j": { "x".repeat(name_bytes): 1 } }.to_vec().unwrap()));
            row.rescued_names().map(String::from).collect::<Vec<_>>()
        };
        assert_eq!(rescued(i64::MAX / 10, 20), [""; 0]);
        assert_eq!(rescued(i64::MAX / 10 + 1, 20), ["n"]);
        assert_eq!(rescued(i64::MIN / 10 - 1, 20), ["n"]);
        assert_eq!(rescued(0, 21), ["j"]);
    }

    #[test]
    fn repeated_names_and_bad_text_are_rescued() {
        let bytes = b"\x1f\0\0\0\x10a\0\x01\0\0\0\x08a\0\x01\x02s\0\x04\0\0\0\x61\xc3\x28\0\x08\xff\0\x01\0";
        let schema = Schema::default().after([Doc(bytes)].into_iter(), 500);
        let mut row = Row::new(&schema, Limits::NONE);
        row.fill(Doc(bytes));
        assert_eq!(row.cells().collect::<Vec<_>>(), [Cell::Bytes(b"1"), Cell::Null]);
        let expected =
            r#"{"a":true,"s":{"$binary":{"base64":"YcMo","subType":"00"}},"$unnamed":{"$bson":"CQAAAAj/AAEA"}}"#;
        assert_eq!(row.rescued(), Cell::Bytes(expected.as_bytes()));
    }
}
