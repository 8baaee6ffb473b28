//! Backends, by the names that they connect with.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::keys::Rule;

/// The backends that match every given name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backends {
    pub database: Option<String>,
    pub role: Option<String>,
    pub application: Option<String>,
}

impl From<&Rule> for Backends {
    fn from(rule: &Rule) -> Self {
        let Rule { database, role, application, .. } = rule.clone();
        Self { database, role, application }
    }
}

impl fmt::Display for Backends {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [
            ("database", &self.database),
            ("role", &self.role),
            ("application", &self.application),
        ];
        let given: Vec<String> = names
            .iter()
            .filter_map(|(what, name)| Some(format!("{what} {}", name.as_ref()?)))
            .collect();
        f.write_str(&given.join(", "))
    }
}
