//! The parts of a status that only their controller knows the type of.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Each is a field of the JSON, under its controller's name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Sections(pub(super) Map<String, Value>);

impl Sections {
    pub fn get<T: DeserializeOwned>(&self, controller: &str) -> Option<T> {
        T::deserialize(self.0.get(controller)?).ok()
    }

    pub fn set(&mut self, controller: &str, section: &impl Serialize) {
        self.0.extend(serde_json::to_value(section).map(|it| (controller.into(), it)));
    }
}
