//! Finds the column of a field or of a nested value.

use foldhash::{HashMap, HashSet};

use super::raw::{DEPTH_MAX, Doc, Element, Value};
use super::schema::Schema;

/// The field that stands for an array's element which is no document.
pub const ELEMENT: &str = "$value";

/// Shows `visit` the fields of a document, or of an array's element.
///
/// Where it is hot, `visit` must be inlined: a value that goes through memory takes longer than its handling.
#[inline(always)]
pub fn each_field<'a>(value: Value<'a>, mut visit: impl FnMut(Element<'a>)) {
    let Value::Document(doc) = value else {
        return visit(Element { name: ELEMENT.as_bytes(), value, bytes: &[] });
    };
    for element in doc.elements() {
        visit(element);
    }
}

/// For top-level fields. Documents mostly repeat one field order, so it guesses before it hashes.
pub struct FieldIndex {
    /// By column. A nested column's is empty.
    names: Vec<Box<[u8]>>,
    by_name: HashMap<Box<[u8]>, usize>,
    /// For each column, the one that followed it last time.
    successor: Vec<Option<usize>>,
    last: usize,
}

impl FieldIndex {
    pub fn new(schema: &Schema) -> Self {
        let mut index = FieldIndex { names: Vec::new(), by_name: HashMap::default(), successor: Vec::new(), last: 0 };
        schema
            .columns
            .iter()
            .for_each(|column| index.push(schema.takes_top_level(column).then_some(column.field.as_bytes())));
        index
    }

    /// Adds the next column, with its top-level field if it has one.
    pub fn push(&mut self, name: Option<&[u8]>) {
        self.by_name.extend(name.map(|name| (name.into(), self.names.len())));
        self.names.push(name.unwrap_or_default().into());
        self.successor.push(None);
    }

    #[inline(always)]
    pub fn find(&mut self, name: &[u8]) -> Option<usize> {
        let guess = self.successor.get(self.last)?.filter(|guess| is_same(&self.names[*guess], name));
        self.last = guess.or_else(|| self.look_up(name))?;
        Some(self.last)
    }

    #[inline(never)]
    fn look_up(&mut self, name: &[u8]) -> Option<usize> {
        Some(*self.successor[self.last].insert(*self.by_name.get(name)?))
    }
}

/// Two overlapping words cover a short name, which spares the call that `==` would make.
#[inline(always)]
fn is_same(a: &[u8], b: &[u8]) -> bool {
    fn has_same_ends<const N: usize>(a: &[u8], b: &[u8]) -> bool {
        a.first_chunk::<N>() == b.first_chunk() && a.last_chunk::<N>() == b.last_chunk()
    }
    match a.len() {
        length if length != b.len() => false,
        2..4 => has_same_ends::<2>(a, b),
        4..8 => has_same_ends::<4>(a, b),
        8..=16 => has_same_ends::<8>(a, b),
        _ => a == b,
    }
}

/// The names that lead to a nested value, with NUL between them, which no name holds.
#[derive(Default)]
pub struct Trail(Vec<u8>);

impl Trail {
    pub fn names(&self) -> Option<Vec<String>> {
        Some(str::from_utf8(&self.0).ok()?.split('\0').map(String::from).collect())
    }

    pub fn dotted(&self) -> String {
        String::from_utf8_lossy(&self.0).replace('\0', ".")
    }

    /// Shows `visit` each value inside a top-level document, and inside each document for which it returns true.
    pub fn walk<'a>(&mut self, name: &[u8], doc: Doc<'a>, visit: &mut impl FnMut(&Trail, Element<'a>) -> bool) {
        name.clone_into(&mut self.0);
        self.descend(doc, 1, visit);
    }

    fn descend<'a>(&mut self, doc: Doc<'a>, depth: usize, visit: &mut impl FnMut(&Trail, Element<'a>) -> bool) {
        let length = self.0.len();
        for element in doc.elements().filter(|element| !matches!(element.value, Value::Malformed(_))) {
            self.0.push(0);
            self.0.extend_from_slice(element.name);
            if visit(self, element)
                && depth < DEPTH_MAX
                && let Value::Document(inner) = element.value
            {
                self.descend(inner, depth + 1, visit);
            }
            self.0.truncate(length);
        }
    }
}

/// For nested values.
#[derive(Default)]
pub struct PathIndex {
    columns: HashMap<Box<[u8]>, usize>,
    /// The documents that have a column somewhere inside.
    parents: HashSet<Box<[u8]>>,
}

impl PathIndex {
    pub fn new(schema: &Schema) -> Self {
        let mut index = PathIndex::default();
        schema.columns.iter().enumerate().for_each(|(place, column)| index.add(&column.path, place));
        index
    }

    pub fn add(&mut self, path: &[String], column: usize) {
        let trail = |length: usize| path[..length].join("\0").into_bytes().into_boxed_slice();
        self.parents.extend((1..path.len()).map(trail));
        self.columns.extend((!path.is_empty()).then(|| (trail(path.len()), column)));
    }

    pub fn is_empty(&self) -> bool {
        self.columns.is_empty()
    }

    pub fn find(&self, trail: &Trail) -> Option<usize> {
        self.columns.get(&trail.0[..]).copied()
    }

    pub fn has_columns_in_field(&self, name: &[u8]) -> bool {
        self.parents.contains(name)
    }

    pub fn has_columns_in(&self, trail: &Trail) -> bool {
        self.has_columns_in_field(&trail.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_differ_in_one_byte_or_in_length_are_told_apart() {
        for length in 0..20 {
            let name = vec![b'a'; length];
            assert!(is_same(&name, &name.clone()));
            assert!(!is_same(&name, &vec![b'a'; length + 1]));
            for place in 0..length {
                let mut other = name.clone();
                other[place] = b'b';
                assert!(!is_same(&name, &other), "byte {place} of {length}");
            }
        }
    }
}
