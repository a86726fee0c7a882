//! Writes BSON as JSON: plainly for a JSON column, canonically for a rescued value.

use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, Datelike, Timelike};

use super::limits::Limits;
use super::number::Number;
use super::raw::{DEPTH_MAX, Doc, Value, write_hex};

/// Years 1 to 9999, in milliseconds.
pub const DATES: std::ops::RangeInclusive<i64> = -62_135_596_800_000..=253_402_300_799_999;

/// The value has no plain JSON form that the destination can hold.
#[derive(Debug, PartialEq, Eq)]
pub struct Unfit;

pub struct Writer<'a> {
    pub out: &'a mut Vec<u8>,
    pub limits: &'a Limits,
}

impl Writer<'_> {
    /// The form that analysts query. On failure the output is left half written.
    #[inline(always)]
    pub fn plain(&mut self, value: Value<'_>) -> Result<(), Unfit> {
        self.value::<false>(&value, 0)
    }

    /// Canonical Extended JSON, extended so that it never fails: see `docs/tables.md`.
    pub fn canonical(&mut self, value: Value<'_>) {
        let written = self.value::<true>(&value, 0);
        debug_assert_eq!(written, Ok(()));
    }

    #[inline]
    fn put(&mut self, text: &str) {
        self.out.extend_from_slice(text.as_bytes());
    }

    fn between(&mut self, before: &str, fill: impl FnOnce(&mut Vec<u8>), after: &str) {
        self.put(before);
        fill(self.out);
        self.put(after);
    }

    /// The commonest types are spared the call.
    #[inline(always)]
    fn value<const CANONICAL: bool>(&mut self, value: &Value<'_>, depth: usize) -> Result<(), Unfit> {
        match *value {
            Value::String(text) => self.string::<CANONICAL>(text),
            Value::Document(doc) if depth < DEPTH_MAX => self.object::<CANONICAL>(doc, depth),
            Value::Array(doc) if depth < DEPTH_MAX => self.array::<CANONICAL>(doc, depth),
            _ => self.other_value::<CANONICAL>(value, depth),
        }
    }

    fn other_value<const CANONICAL: bool>(&mut self, &value: &Value<'_>, depth: usize) -> Result<(), Unfit> {
        let number = |out: &mut Vec<u8>| Number::of(value).into_iter().for_each(|number| number.write(out));
        match value {
            Value::Int32(_) if CANONICAL => self.between(r#"{"$numberInt":""#, number, "\"}"),
            Value::Int64(_) if CANONICAL => self.between(r#"{"$numberLong":""#, number, "\"}"),
            Value::Decimal(_) if CANONICAL => self.between(r#"{"$numberDecimal":""#, number, "\"}"),
            Value::Double(double) if CANONICAL || !double.is_finite() => {
                self.between(r#"{"$numberDouble":""#, number, "\"}")
            }
            Value::Int32(_) | Value::Int64(_) | Value::Double(_) => number(self.out),
            Value::Decimal(_) => self.between("\"", number, "\""),
            Value::Symbol(text) if CANONICAL => self.wrapped::<CANONICAL>(r#"{"$symbol":"#, text, "}")?,
            Value::String(text) | Value::Symbol(text) => self.string::<CANONICAL>(text)?,
            Value::ObjectId(id) if CANONICAL => self.between(r#"{"$oid":""#, |out| write_hex(out, id), "\"}"),
            Value::ObjectId(id) => self.between("\"", |out| write_hex(out, id), "\""),
            Value::Bool(flag) => self.put(if flag { "true" } else { "false" }),
            Value::Undefined if CANONICAL => self.put(r#"{"$undefined":true}"#),
            Value::Null | Value::Undefined => self.put("null"),
            Value::Date(millis) if !CANONICAL && DATES.contains(&millis) => {
                self.between("\"", |out| write_date(out, millis), "\"")
            }
            Value::Date(millis) => self.put(&format!(r#"{{"$date":{{"$numberLong":"{millis}"}}}}"#)),
            Value::Binary(..) if !CANONICAL && let Some(uuid) = value.uuid() => {
                self.between("\"", |out| write_uuid(out, uuid), "\"")
            }
            Value::Binary(subtype, bytes) => self.binary::<CANONICAL>(subtype, bytes)?,
            Value::Timestamp(time) => {
                self.put(&format!(r#"{{"$timestamp":{{"t":{},"i":{}}}}}"#, time >> 32, time as u32))
            }
            Value::MinKey => self.put(r#"{"$minKey":1}"#),
            Value::MaxKey => self.put(r#"{"$maxKey":1}"#),
            Value::Code(code) => self.wrapped::<CANONICAL>(r#"{"$code":"#, code, "}")?,
            Value::CodeWithScope(code, scope) => {
                self.wrapped::<CANONICAL>(r#"{"$code":"#, code, r#","$scope":"#)?;
                self.value::<CANONICAL>(&Value::Document(scope), depth + 1)?;
                self.put("}");
            }
            Value::Regex(pattern, options) => {
                self.wrapped::<CANONICAL>(r#"{"$regularExpression":{"pattern":"#, pattern, ",")?;
                self.wrapped::<CANONICAL>(r#""options":"#, options, "}}")?;
            }
            Value::DbPointer(namespace, id) => {
                self.wrapped::<CANONICAL>(r#"{"$dbPointer":{"$ref":"#, namespace, ",")?;
                self.between(r#""$id":{"$oid":""#, |out| write_hex(out, id), "\"}}}");
            }
            Value::Malformed(bytes) => self.opaque::<CANONICAL>(bytes)?,
            Value::Document(too_deep) | Value::Array(too_deep) => self.opaque::<CANONICAL>(too_deep.0)?,
        }
        Ok(())
    }

    fn array<const CANONICAL: bool>(&mut self, doc: Doc<'_>, depth: usize) -> Result<(), Unfit> {
        self.out.push(b'[');
        let start = self.out.len();
        for element in doc.elements() {
            if self.out.len() > start {
                self.out.push(b',');
            }
            self.value::<CANONICAL>(&element.value, depth + 1)?;
        }
        self.out.push(b']');
        Ok(())
    }

    fn object<const CANONICAL: bool>(&mut self, doc: Doc<'_>, depth: usize) -> Result<(), Unfit> {
        let start = self.out.len();
        // One bit per name. Only a bit that is met twice makes us look for a repeated name.
        let mut seen = 0u128;
        let mut known_distinct = false;
        self.out.push(b'{');
        for element in doc.elements() {
            if seen != 0 {
                self.out.push(b',');
            }
            let name = element.name;
            let bit = 1 << (name.iter().fold(0u8, |hash, byte| hash.wrapping_mul(31).wrapping_add(*byte)) & 127);
            let repeated = seen & bit != 0 && !std::mem::replace(&mut known_distinct, true) && repeats_a_name(doc);
            seen |= bit;
            if repeated || name.len() > self.limits.name_bytes || self.string::<false>(name).is_err() {
                self.out.truncate(start);
                return self.opaque::<CANONICAL>(doc.0);
            }
            self.out.push(b':');
            self.value::<CANONICAL>(&element.value, depth + 1)?;
        }
        self.out.push(b'}');
        Ok(())
    }

    /// BSON that JSON cannot express.
    fn opaque<const CANONICAL: bool>(&mut self, bytes: &[u8]) -> Result<(), Unfit> {
        if !CANONICAL {
            return Err(Unfit);
        }
        self.wrapped::<CANONICAL>(r#"{"$bson":"#, BASE64_STANDARD.encode(bytes).as_bytes(), "}")
    }

    fn binary<const CANONICAL: bool>(&mut self, subtype: u8, bytes: &[u8]) -> Result<(), Unfit> {
        let after = format!(r#","subType":"{subtype:02x}"}}}}"#);
        self.wrapped::<CANONICAL>(r#"{"$binary":{"base64":"#, BASE64_STANDARD.encode(bytes).as_bytes(), &after)
    }

    fn wrapped<const CANONICAL: bool>(&mut self, before: &str, text: &[u8], after: &str) -> Result<(), Unfit> {
        self.put(before);
        self.string::<CANONICAL>(text)?;
        self.put(after);
        Ok(())
    }

    #[inline(always)]
    fn string<const CANONICAL: bool>(&mut self, bytes: &[u8]) -> Result<(), Unfit> {
        if is_plain_ascii(bytes) && self.limits.string_bytes.is_none_or(|max| bytes.len() <= max) {
            self.out.push(b'"');
            self.out.extend_from_slice(bytes);
            self.out.push(b'"');
            return Ok(());
        }
        self.other_string::<CANONICAL>(bytes)
    }

    #[inline(never)]
    fn other_string<const CANONICAL: bool>(&mut self, bytes: &[u8]) -> Result<(), Unfit> {
        if self.limits.holds_text(bytes) {
            write_string(self.out, bytes);
            return Ok(());
        }
        if !CANONICAL {
            return Err(Unfit);
        }
        let (Ok(mut text), Some(bytes_max), false) =
            (str::from_utf8(bytes), self.limits.string_bytes, bytes.contains(&0))
        else {
            return self.binary::<CANONICAL>(0, bytes);
        };
        self.put(r#"{"$pieces":["#);
        while !text.is_empty() {
            let (piece, rest) = text.split_at(text.floor_char_boundary(bytes_max));
            write_string(self.out, piece.as_bytes());
            self.put(if rest.is_empty() { "]}" } else { "," });
            text = rest;
        }
        Ok(())
    }
}

fn repeats_a_name(doc: Doc<'_>) -> bool {
    let mut names = foldhash::HashSet::default();
    !doc.elements().all(|element| names.insert(element.name))
}

#[inline(always)]
const fn needs_escape(byte: u8) -> bool {
    (byte < 0x20) | (byte == b'"') | (byte == b'\\')
}

/// No early exit, so that the compiler can check many bytes at a time.
#[inline(always)]
fn has_any(text: &[u8], is_wanted: impl Fn(u8) -> bool) -> bool {
    text.iter().fold(false, |found, &byte| found | is_wanted(byte))
}

/// Whether it is valid text, and stands in a JSON string as it is.
#[inline(always)]
fn is_plain_ascii(text: &[u8]) -> bool {
    const IS_PLAIN: [bool; 256] = {
        let mut table = [false; 256];
        let mut byte = 0u8;
        while byte.is_ascii() {
            table[byte as usize] = !needs_escape(byte);
            byte += 1;
        }
        table
    };
    match text.len() {
        // Too short for many bytes at a time.
        ..32 => text.iter().all(|byte| IS_PLAIN[usize::from(*byte)]),
        _ => !has_any(text, |byte| needs_escape(byte) | !byte.is_ascii()),
    }
}

/// Appends UTF-8 text as a JSON string.
pub fn write_string(out: &mut Vec<u8>, text: &[u8]) {
    out.push(b'"');
    if !has_any(text, needs_escape) {
        out.extend_from_slice(text);
    } else {
        for &byte in text {
            match byte {
                b'"' | b'\\' => out.extend_from_slice(&[b'\\', byte]),
                b'\n' => out.extend_from_slice(b"\\n"),
                ..0x20 => {
                    out.extend_from_slice(b"\\u00");
                    write_hex(out, &[byte]);
                }
                _ => out.push(byte),
            }
        }
    }
    out.push(b'"');
}

/// Appends a date within [`DATES`] as ISO 8601.
pub fn write_date(out: &mut Vec<u8>, millis: i64) {
    let time = DateTime::from_timestamp_millis(millis).unwrap_or_default().naive_utc();
    let mut text = *b"0000-00-00T00:00:00.000Z";
    let parts = [
        time.year() as u32,
        time.month(),
        time.day(),
        time.hour(),
        time.minute(),
        time.second(),
        time.nanosecond() / 1_000_000,
    ];
    for (mut part, mut place) in parts.into_iter().zip([3, 6, 9, 12, 15, 18, 22]) {
        while part > 0 {
            text[place] = b'0' + (part % 10) as u8;
            part /= 10;
            place = place.saturating_sub(1);
        }
    }
    out.extend_from_slice(&text);
}

pub fn write_uuid(out: &mut Vec<u8>, uuid: [u8; 16]) {
    out.extend_from_slice(uuid::Uuid::from_bytes(uuid).hyphenated().encode_lower(&mut [0; 36]).as_bytes());
}

/// Parses JSON that may nest as deeply as a document does.
pub fn parse<T: serde::de::DeserializeOwned>(text: &[u8]) -> serde_json::Result<T> {
    let mut parser = serde_json::Deserializer::from_slice(text);
    if depth(text) <= 4 * DEPTH_MAX {
        parser.disable_recursion_limit();
    }
    T::deserialize(&mut parser)
}

fn depth(text: &[u8]) -> usize {
    let (mut depth, mut deepest, mut in_string) = (0usize, 0, false);
    let mut bytes = text.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => in_string = !in_string,
            b'{' | b'[' if !in_string => depth += 1,
            b'}' | b']' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

#[cfg(test)]
mod tests {
    use bson::{Bson, doc};

    use super::*;
    use crate::model::arbitrary;

    fn write(bytes: &[u8], string_bytes: Option<usize>) -> (Option<String>, String) {
        let limits = &Limits { string_bytes, ..Limits::NONE };
        let (mut plain, mut canonical) = (Vec::new(), Vec::new());
        let fits = Writer { out: &mut plain, limits }.plain(Value::Document(Doc(bytes))).is_ok();
        Writer { out: &mut canonical, limits }.canonical(Value::Document(Doc(bytes)));
        (fits.then(|| String::from_utf8(plain).unwrap()), String::from_utf8(canonical).unwrap())
    }

    #[test]
    fn the_bson_crate_reads_canonical_json_back_unchanged() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..3000 {
            let document = arbitrary::document(&mut rng, 3);
            let (plain, canonical) = write(&document.to_vec().unwrap(), None);
            parse::<serde_json::Value>(plain.unwrap().as_bytes()).unwrap();
            let read = Bson::try_from(parse::<serde_json::Value>(canonical.as_bytes()).unwrap()).unwrap();
            assert_eq!(format!("{read:?}"), format!("{:?}", Bson::Document(document)));
        }
    }

    #[test]
    fn plain_json_is_what_analysts_expect() {
        let document =
            doc! { "at": bson::DateTime::from_millis(*DATES.start() + 5), "nan": f64::NAN, "n": [1, 2.5, null] };
        let expected = r#"{"at":"0001-01-01T00:00:00.005Z","nan":{"$numberDouble":"NaN"},"n":[1,2.5,null]}"#;
        assert_eq!(write(&document.to_vec().unwrap(), None).0.unwrap(), expected);
    }

    #[test]
    fn what_json_cannot_hold_is_still_recoverable() {
        let long = doc! { "a": "ééé", "b": "\0" }.to_vec().unwrap();
        let expected = r#"{"a":{"$pieces":["éé","é"]},"b":{"$binary":{"base64":"AA==","subType":"00"}}}"#;
        assert_eq!(write(&long, Some(5)), (None, expected.to_owned()));
        let repeated = b"\x0b\0\0\0\x0aa\0\x0aa\0\0";
        assert_eq!(write(repeated, None), (None, r#"{"$bson":"CwAAAAphAAphAAA="}"#.to_owned()));
    }
}
