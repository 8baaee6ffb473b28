//! Reading as much of a damaged undo journal as is whole.

use std::fmt;

use serde::de::{DeserializeOwned, DeserializeSeed, Error, IgnoredAny};
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};

use super::journal::{Journal, VERSION};

impl Journal {
    /// The entries that come before the damage. Nothing is taken from a newer format.
    pub fn salvage(json: &[u8]) -> Self {
        let mut journal = Self::default();
        let mut reader = serde_json::Deserializer::from_slice(json);
        let _damage = reader.deserialize_map(Fields(&mut journal));
        journal
    }
}

struct Fields<'a>(&'a mut Journal);

impl<'de> Visitor<'de> for Fields<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a journal")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(name) = fields.next_key::<String>()? {
            match name.as_str() {
                "version" => {
                    if fields.next_value::<u32>()? > VERSION {
                        *self.0 = Journal::default();
                        return Err(A::Error::custom("a newer format"));
                    }
                }
                "boot_id" => self.0.boot_id = fields.next_value()?,
                "settings" => fields.next_value_seed(Items(&mut self.0.settings))?,
                "pools" => fields.next_value_seed(Items(&mut self.0.pools))?,
                _ => drop(fields.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }
}

/// Keeps each item as soon as it is read.
struct Items<'a, T>(&'a mut Vec<T>);

impl<'de, T: DeserializeOwned> DeserializeSeed<'de> for Items<'_, T> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        reader.deserialize_seq(self)
    }
}

impl<'de, T: DeserializeOwned> Visitor<'de> for Items<'_, T> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            self.0.push(item);
        }
        Ok(())
    }
}
