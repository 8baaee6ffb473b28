//! A section's keys as a table, from which both the reader and the JSON Schema follow.

use super::error::{Origins, hint};
use super::schema::Form;
use super::yaml::{Entry, Node};
use super::{Facts, PolicyError, Result};

pub(super) struct Field<T> {
    pub key: &'static str,
    pub doc: &'static str,
    pub form: Form,
    pub read: fn(&mut T, &Node, &mut Reading) -> Result<()>,
}

/// What a reader needs besides its value.
pub(super) struct Reading<'a> {
    pub facts: &'a Facts,
    pub origins: &'a mut Origins,
}

impl Reading<'_> {
    /// Lays the entries of `node`, the section called `path`, over `target`.
    pub fn section<T>(
        &mut self,
        path: &str,
        fields: &[Field<T>],
        target: &mut T,
        node: &Node,
    ) -> Result<()> {
        node.entries()?.iter().try_for_each(|entry| match field(fields, entry) {
            Some(field) => self.entry(path, field, target, entry),
            None => Err(unknown_key(path, entry, keys(fields))),
        })
    }

    pub fn entry<T>(
        &mut self,
        path: &str,
        field: &Field<T>,
        target: &mut T,
        entry: &Entry,
    ) -> Result<()> {
        self.origins.note(format!("{path}.{}", field.key), &entry.node.at);
        (field.read)(target, &entry.node, self)
    }
}

pub(super) fn field<'a, T>(fields: &'a [Field<T>], entry: &Entry) -> Option<&'a Field<T>> {
    fields.iter().find(|field| field.key == &*entry.key)
}

pub(super) fn keys<T>(fields: &[Field<T>]) -> impl Iterator<Item = &'static str> {
    fields.iter().map(|field| field.key)
}

pub(super) fn unknown_key(
    path: &str,
    entry: &Entry,
    known: impl Iterator<Item = &'static str>,
) -> PolicyError {
    let key = &entry.key;
    let hint = hint(key, &known.collect::<Vec<_>>());
    let place = if path.is_empty() { "at the top level".into() } else { format!("in `{path}`") };
    entry.key_at.error(format!("unknown key `{key}` {place}; {hint}"))
}
