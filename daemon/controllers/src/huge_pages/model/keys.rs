//! `memory.huge_pages`.

use schemars::{Schema, SchemaGenerator, json_schema};

use crate::policy::key::{SCALAR, Spelling};
use crate::policy::spelling::{Parsed, is_word, switch};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HugePagesMode {
    #[default]
    Auto,
    Off,
}

impl Spelling for HugePagesMode {
    fn scalar(text: &str) -> Parsed<Self> {
        match switch(text) {
            Some(false) => Ok(Self::Off),
            Some(true) => Ok(Self::Auto),
            None if is_word(text, "auto") => Ok(Self::Auto),
            None => {
                Err(format!("`{text}` is not auto or off; a pool is sized by `host.hugepages`"))
            }
        }
    }

    fn schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": SCALAR, "examples": ["auto", "off"]})
    }
}
