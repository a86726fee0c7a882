//! A table's columns, and how a batch of documents changes them.
//!
//! Columns are only ever added or widened, and a value goes to the same place
//! under the schema that first saw it as under any later one. So destinations
//! and replays agree, however far apart they run.

use serde::{Deserialize, Serialize};

use super::ids::ColumnId;
use super::inference::Inference;
use super::names::{Taken, snake_case};
use super::projection::{Pin, Projection};
use super::raw::{Doc, Value};
use super::types::ColumnType;
use super::unnest::Arrays;
use super::{DOCUMENT, Field, Role, TableName};

/// The field of the column that holds the whole document.
pub const WHOLE: &str = "$$ROOT";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub id: ColumnId,
    /// A nested value's is its path, with dots.
    pub field: String,
    /// Empty for a top-level field.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub path: Vec<String>,
    #[serde(rename = "column")]
    pub name: String,
    #[serde(rename = "type")]
    pub kind: ColumnType,
    /// The column holds an integer that would change as a DOUBLE.
    pub beyond_double: bool,
}

impl Column {
    pub fn is_whole_document(&self) -> bool {
        self.name == DOCUMENT && self.field == WHOLE
    }
}

/// A column as `_skippr_tables` lists it. This JSON is part of the table contract.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishedColumn {
    pub field: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub path: Vec<String>,
    #[serde(rename = "column")]
    pub name: String,
    #[serde(rename = "type")]
    pub kind: ColumnType,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub beyond_double: bool,
    /// For a column of a child table: that table, and its array.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table: Option<TableName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub array: Option<String>,
}

/// The table of one array's elements.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Child {
    pub array: String,
    pub table: TableName,
    pub schema: Schema,
}

impl Child {
    pub fn role(&self) -> Role {
        Role::Child(self.table)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    pub columns: Vec<Column>,
    /// The highest id that a column has ever had.
    last_id: ColumnId,
    /// How often a column has been given another name, which files built before do not have.
    #[serde(default)]
    renames: u32,
    /// The stored tables still have these columns, with values, so no other field may get their names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    former_names: Vec<(ColumnId, String)>,
    /// With those whose arrays are no longer unnested, which keep their names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    children: Vec<Child>,
    /// The configuration's, for all of the table.
    #[serde(skip)]
    projection: Projection,
    /// The share of that which is for these columns.
    #[serde(skip)]
    pub(super) rules: Projection,
}

/// The columns that some files have, each with the type that it had when they were built.
pub type FileColumns = Vec<(ColumnId, ColumnType)>;

impl Schema {
    /// Gives the columns their ids in order.
    pub fn from_published(columns: &[PublishedColumn]) -> Schema {
        let mut whole = Schema::default();
        for PublishedColumn { field, path, name, kind, beyond_double, table, array } in columns.iter().cloned() {
            let schema = match table.zip(array) {
                Some((table, array)) => &mut whole.child_for(array, table).schema,
                None => &mut whole,
            };
            schema.push(field, path, name, kind).beyond_double = beyond_double;
        }
        whole
    }

    pub fn published(&self) -> Vec<PublishedColumn> {
        let publish = |column: &Column, child: Option<&Child>| {
            let Column { id: _, field, path, name, kind, beyond_double } = column.clone();
            let (table, array) = child.map(|child| (child.table, child.array.clone())).unzip();
            PublishedColumn { field, path, name, kind, beyond_double, table, array }
        };
        let of_children =
            self.children().flat_map(|child| child.schema.columns.iter().map(|column| publish(column, Some(child))));
        self.columns.iter().map(|column| publish(column, None)).chain(of_children).collect()
    }

    fn push(&mut self, field: String, path: Vec<String>, name: String, kind: ColumnType) -> &mut Column {
        self.last_id = self.last_id.next();
        self.columns.push(Column { id: self.last_id, field, path, name, kind, beyond_double: false });
        self.columns.last_mut().expect("it was just added")
    }

    /// The columns' names, and those that the configuration keeps for columns to come.
    pub(super) fn taken_names(&self) -> Taken {
        let given = self.rules.columns.values().filter_map(|pin| pin.name.as_deref());
        let former = self.former_names.iter().map(|(_, name)| name.as_str());
        Taken::columns(self.columns.iter().map(|column| column.name.as_str()).chain(given).chain(former))
    }

    pub(super) fn add(&mut self, taken: &mut Taken, field: String, path: Vec<String>, kind: ColumnType) -> &mut Column {
        let given = self.rules.columns.get(&field).filter(|_| self.pinned_column(&field).is_none());
        let name =
            given.and_then(|pin| pin.name.clone()).unwrap_or_else(|| taken.take_like(&snake_case(&field, "field")));
        self.push(field, path, name, kind)
    }

    pub fn column(&self, id: ColumnId) -> Option<&Column> {
        let index = self.columns.binary_search_by_key(&id, |column| column.id).ok()?;
        Some(&self.columns[index])
    }

    pub fn file_columns(&self) -> FileColumns {
        self.columns.iter().map(|column| (column.id, column.kind)).collect()
    }

    pub fn fields(&self) -> Vec<Field> {
        self.columns.iter().map(|column| Field::new(&column.name, column.kind)).collect()
    }

    /// The place of the column of `_id`.
    pub fn id_column(&self) -> Option<usize> {
        self.columns.iter().position(|column| column.field == "_id")
    }

    pub fn renames(&self) -> u32 {
        self.renames + self.children.iter().map(|child| child.schema.renames).sum::<u32>()
    }

    /// Those whose arrays are unnested now.
    pub fn children(&self) -> impl Iterator<Item = &Child> {
        self.children.iter().filter(|child| self.projection.unnest.contains(&child.array))
    }

    /// With those that it once had.
    pub fn all_children(&self) -> impl Iterator<Item = &Child> {
        self.children.iter()
    }

    pub fn child_names(&self) -> impl Iterator<Item = &str> {
        self.all_children().map(|child| child.table.as_str())
    }

    /// The schema from which the stored table of this role has its columns.
    pub fn of(&self, role: Role) -> &Schema {
        self.children.iter().find(|child| child.role() == role).map_or(self, |child| &child.schema)
    }

    pub(super) fn array_above(&self, path: &str) -> Option<&str> {
        self.projection.array_above(path)
    }

    /// The unnested arrays that have no table yet.
    pub fn unnamed_arrays(&self) -> Vec<String> {
        let has_table = |array: &&String| self.children.iter().any(|child| child.array == **array);
        self.projection.unnest.iter().filter(|array| !has_table(array)).cloned().collect()
    }

    pub fn add_child(&mut self, array: String, table: TableName) {
        let rules = self.projection.of(Some(&array));
        self.child_for(array, table).schema.follow(rules).expect("a new table has no name to clash with");
    }

    pub fn forget_children(&mut self) {
        self.renames = self.renames() + u32::from(!self.children.is_empty());
        self.children.clear();
    }

    fn child_for(&mut self, array: String, table: TableName) -> &mut Child {
        let place = self.children.iter().position(|child| child.array == array).unwrap_or(self.children.len());
        if place == self.children.len() {
            self.children.push(Child { array, table, schema: Schema::default() });
        }
        &mut self.children[place]
    }

    /// The place of the column that a key of `columns` means. A top-level field whose own name has the dot wins.
    pub(super) fn pinned_column(&self, field: &str) -> Option<usize> {
        let matching = self.columns.iter().enumerate().filter(|(_, column)| column.field == field);
        matching.min_by_key(|(_, column)| column.path.len()).map(|(place, _)| place)
    }

    pub(super) fn pin(&self, column: &Column) -> Option<&Pin> {
        let is_meant = || self.pinned_column(&column.field).is_some_and(|place| self.columns[place].id == column.id);
        self.rules.columns.get(&column.field).filter(|_| is_meant())
    }

    /// Whether the configuration has chosen the column's type.
    pub fn is_pinned(&self, column: &Column) -> bool {
        self.pin(column).is_some_and(|pin| pin.kind.is_some())
    }

    /// Whether a top-level field of the column's `field` goes into it.
    pub(super) fn takes_top_level(&self, column: &Column) -> bool {
        (column.path.is_empty() && !column.is_whole_document()) || self.pin(column).is_some()
    }

    /// Gives pinned fields their columns, types and names, and hashed fields a type that holds text.
    /// Fails with a name that is asked for, and that another column has or had.
    pub fn configure(&mut self, projection: &Projection) -> Result<(), String> {
        self.projection = projection.clone();
        for child in self.children.iter_mut().filter(|child| projection.unnest.contains(&child.array)) {
            child.schema.follow(projection.of(Some(&child.array)))?;
        }
        self.follow(projection.of(None))
    }

    fn follow(&mut self, rules: Projection) -> Result<(), String> {
        self.rules = rules.clone();
        for column in self.columns.iter_mut().filter(|column| column.kind != ColumnType::Json) {
            if rules.hashed.contains(&column.field) {
                column.kind = ColumnType::String;
            }
        }
        let mut taken = self.taken_names();
        for (field, pin) in &rules.columns {
            let place = self.pinned_column(field);
            let own = place.map(|place| self.columns[place].id);
            let present = self.columns.iter().map(|column| (column.id, &column.name));
            let mut names = present.chain(self.former_names.iter().map(|(id, name)| (*id, name)));
            if let Some((_, name)) = names.find(|(id, name)| Some(*id) != own && pin.name.as_ref() == Some(name)) {
                return Err(name.clone());
            }
            if let Some(kind) = pin.kind.filter(|_| place.is_none()) {
                self.add(&mut taken, field.clone(), Vec::new(), kind);
            }
            self.apply_pin(field, pin);
        }
        if rules.is_document && !self.columns.iter().any(Column::is_whole_document) {
            let is_free = self.columns.iter().all(|column| column.name != DOCUMENT);
            is_free.then(|| self.push(WHOLE.into(), Vec::new(), DOCUMENT.into(), ColumnType::Json)).ok_or(DOCUMENT)?;
        }
        Ok(())
    }

    fn apply_pin(&mut self, field: &str, pin: &Pin) {
        let Some(place) = self.pinned_column(field) else { return };
        let is_alone = self.columns.iter().filter(|column| column.field == field).count() == 1;
        let column = &mut self.columns[place];
        column.kind = pin.kind.unwrap_or(column.kind);
        if is_alone && column.path.is_empty() && field.contains('.') {
            column.path = field.split('.').map(String::from).collect();
        }
        if let Some(name) = pin.name.as_ref().filter(|name| **name != column.name) {
            self.former_names.push((column.id, std::mem::replace(&mut column.name, name.clone())));
            self.renames += 1;
        }
    }

    /// The schema after inspecting every field of every document.
    pub fn after<'a>(&self, documents: impl Iterator<Item = Doc<'a>>, columns_max: usize) -> Schema {
        let mut evolution = Evolution::new(self, columns_max);
        documents.for_each(|doc| evolution.see(doc));
        evolution.finish()
    }
}

/// What a schema and its children become, one document at a time.
pub struct Evolution<'s> {
    before: &'s Schema,
    arrays: Arrays,
    own: Inference<'s>,
    of_children: Vec<Inference<'s>>,
}

impl<'s> Evolution<'s> {
    pub fn new(before: &'s Schema, columns_max: usize) -> Self {
        Evolution {
            before,
            arrays: Arrays::new(before),
            own: Inference::new(before, columns_max),
            of_children: before.children().map(|child| Inference::new(&child.schema, columns_max)).collect(),
        }
    }

    pub fn see(&mut self, doc: Doc<'_>) {
        self.own.see(Value::Document(doc));
        let seen = self.arrays.each_element(doc, |place, value| {
            self.of_children[place.child].see(value);
            Ok(())
        });
        seen.expect("seeing cannot fail");
    }

    pub fn finish(self) -> Schema {
        let mut schema = self.before.clone();
        self.own.apply(&mut schema);
        for (child, inference) in self.before.children().zip(self.of_children) {
            inference.apply(&mut schema.child_for(child.array.clone(), child.table).schema);
        }
        schema
    }
}

#[cfg(test)]
mod tests {
    use bson::{Bson, doc};

    use super::*;

    /// The type of field `v` after these batches.
    fn type_after(batches: &[&[Bson]]) -> String {
        let schema = batches.iter().fold(Schema::default(), |schema, batch| {
            let documents: Vec<_> = batch.iter().map(|value| doc! { "v": value }.to_vec().unwrap()).collect();
            schema.after(documents.iter().map(|bytes| Doc(bytes)), 500)
        });
        schema.columns.first().map_or("none".to_owned(), |column| column.kind.to_string())
    }

    fn decimal(text: &str) -> Bson {
        Bson::Decimal128(text.parse().unwrap())
    }

    #[test]
    fn a_new_column_gets_the_narrowest_type() {
        let large = Bson::Int64((1 << 53) + 1);
        assert_eq!(type_after(&[&[Bson::Null]]), "none");
        assert_eq!(type_after(&[&[1.into(), Bson::Null, large.clone()]]), "bigint");
        assert_eq!(type_after(&[&[1.into(), 0.5.into()]]), "double");
        assert_eq!(type_after(&[&[large.clone(), 0.5.into()]]), "decimal(38,9)");
        assert_eq!(type_after(&[&[large, f64::NAN.into()]]), "string");
        assert_eq!(type_after(&[&[decimal("1234567890123456.123456789012345678"), decimal("NaN")]]), "decimal(38,18)");
        assert_eq!(type_after(&[&[1.into(), true.into()]]), "string");
        assert_eq!(type_after(&[&[1.into(), Bson::Array(vec![])]]), "json");
    }

    #[test]
    fn a_column_keeps_its_id_and_no_id_is_published() {
        let after = |schema: &Schema, document: bson::Document| {
            schema.after([Doc(&document.to_vec().unwrap())].into_iter(), 500)
        };
        let first = after(&Schema::default(), doc! { "b": 1 });
        let second = after(&first, doc! { "a": true, "b": 0.5 });

        let (id, _) = first.file_columns()[0];
        assert_eq!(second.column(id).map(|column| (&*column.field, column.kind)), Some(("b", ColumnType::Double)));
        assert_eq!(Schema::from_published(&second.published()), second);
        let published = serde_json::to_string(&first.published()).unwrap();
        assert_eq!(published, r#"[{"field":"b","column":"b","type":"bigint"}]"#);
    }

    #[test]
    fn only_bigint_widens_and_only_without_loss() {
        let large = Bson::Int64((1 << 53) + 1);
        assert_eq!(type_after(&[&[10.into()], &[10.5.into()]]), "double");
        assert_eq!(type_after(&[&[10.into()], &[decimal("10.5")]]), "decimal(38,9)");
        assert_eq!(type_after(&[&[10.into()], &[11.0.into(), "many".into(), decimal("1E+6144")]]), "bigint");
        assert_eq!(type_after(&[std::slice::from_ref(&large), &[10.5.into(), f64::NAN.into()]]), "decimal(38,9)");
        assert_eq!(type_after(&[&[1.into()], &[large], &[f64::NAN.into()]]), "bigint");
        assert_eq!(type_after(&[&[true.into()], &[10.5.into()]]), "boolean");
    }
}
