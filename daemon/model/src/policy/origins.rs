//! Where each key of a policy was set, for errors that are found later.

use std::collections::BTreeMap;
use std::fmt;

use super::error::{Location, PolicyError};
use super::yaml::{Node, Value};

/// Where each key was last set. Policies that differ only in this are equal.
#[derive(Clone, Default)]
pub struct Origins(BTreeMap<String, Location>);

impl Origins {
    pub(crate) fn note(&mut self, key: impl Into<String>, at: &Location) {
        self.0.insert(key.into(), at.clone());
    }

    /// Notes every key at and under `node`, whose own is `key`.
    pub(crate) fn note_all(&mut self, key: &str, node: &Node) {
        match &node.value {
            Value::Null => return self.forget(key),
            Value::Map(_) if key.ends_with(".rules") => self.note_all(&format!("{key}.0"), node),
            Value::Map(entries) => {
                entries.iter().for_each(|it| self.note_all(&format!("{key}.{}", it.key), &it.node))
            }
            Value::List(items) => (items.iter().enumerate())
                .for_each(|(index, item)| self.note_all(&format!("{key}.{index}"), item)),
            _ => {}
        }
        self.note(key, &node.at);
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    fn forget(&mut self, key: &str) {
        self.0.remove(key);
    }

    /// An error that points at the line which set `key`, if a file did.
    pub fn error(&self, key: &str, message: impl Into<String>) -> PolicyError {
        PolicyError { message: message.into(), at: self.0.get(key).cloned() }
    }
}

impl fmt::Debug for Origins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl PartialEq for Origins {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}
