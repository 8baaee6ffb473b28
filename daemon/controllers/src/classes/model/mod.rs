//! Which of a server's processes get the CPU first.

mod activity;
pub mod crowding;
pub(crate) mod keys;
mod names;
mod pattern;
mod status;
mod weigher;
mod weight;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

pub use self::activity::{Activity, Contest, State, Wait};
pub use self::names::{Catalog, Names};
use self::pattern::fits;
pub use self::status::{ClassStatus, Weighing, WeightsStatus};
pub use self::weigher::{Member, Weigher};
pub use self::weight::{Nice, Weight};
use crate::placement::Identity;

/// What reports call the processes that are in no class.
pub const NO_CLASS: &str = "(none)";

/// The processes of one kind that match every given name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Class {
    pub name: String,
    pub backend: BackendKind,
    pub database: Option<String>,
    pub role: Option<String>,
    /// The login roles in `role`, where that is a group. [`Names::resolve`] fills them in.
    pub members: BTreeSet<String>,
    /// A `*` in it stands for any text.
    pub application: Option<String>,
    pub weight: Weight,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackendKind {
    #[default]
    Client,
    Autovacuum,
    Walsender,
    /// Background workers: those of logical replication and of extensions.
    Background,
}

impl Class {
    pub fn matches(&self, backend: BackendKind, identity: &Identity) -> bool {
        let Identity { database, role, application } = identity;
        self.backend == backend
            && self.takes([database, role, application].map(|name| name.as_deref()))
    }

    /// Whether it matches all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let names = [&other.database, &other.role, &other.application];
        self.backend == other.backend && self.takes(names.map(|name| name.as_deref()))
    }

    fn takes(&self, [database, role, application]: [Option<&str>; 3]) -> bool {
        let is_in_role = |ours| role.is_some_and(|it| it == ours || self.members.contains(it));
        self.database.as_deref().is_none_or(|ours| database == Some(ours))
            && self.role.as_deref().is_none_or(is_in_role)
            && self
                .application
                .as_ref()
                .is_none_or(|ours| application.is_some_and(|it| fits(ours, it)))
    }
}

/// The place of the first class that matches. A backend of a pooler serves another client next, so
/// its application counts only within a transaction.
pub fn class_of(classes: &[Class], activity: &Activity, is_pooled: bool) -> Option<usize> {
    let backend = activity.backend?;
    let is_between_clients = is_pooled && activity.state == State::Idle;
    classes.iter().position(|class| {
        class.matches(backend, &activity.identity)
            && !(is_between_clients && class.application.is_some())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_class_with_the_kind_and_every_name_wins() {
        let text = |name: &str| Some(name.to_owned());
        let classes = [
            Class { role: text("analyst"), application: text("psql"), ..Class::default() },
            Class { database: text("shop"), ..Class::default() },
            Class { backend: BackendKind::Autovacuum, ..Class::default() },
        ];
        let of = |backend, [database, role, application]: [&str; 3], is_pooled| {
            let [database, role, application] =
                [database, role, application].map(|it| Some(it.into()));
            let identity = Identity { database, role, application };
            class_of(&classes, &Activity { backend, identity, ..Activity::default() }, is_pooled)
        };
        let client = Some(BackendKind::Client);
        assert_eq!(of(client, ["shop", "analyst", "psql"], false), Some(0));
        assert_eq!(of(client, ["shop", "analyst", "psql"], true), Some(1));
        assert_eq!(of(client, ["wiki", "analyst", "web"], false), None);
        assert_eq!(of(Some(BackendKind::Autovacuum), ["shop", "", ""], false), Some(2));
        assert_eq!(of(None, ["shop", "analyst", "psql"], false), None);
    }
}
