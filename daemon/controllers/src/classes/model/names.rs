//! The names that a server has, and what they mean for its classes.

use std::collections::{BTreeMap, BTreeSet};

use super::Class;
use super::pattern::fits;
use crate::policy::nearest;

/// Clients choose their application names, so only this many are remembered.
const MOST_APPLICATIONS: usize = 256;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    pub databases: BTreeSet<String>,
    pub login_roles: BTreeSet<String>,
    /// Each role that cannot log in.
    pub groups: BTreeSet<String>,
    /// The direct members of each role that has some.
    pub members: BTreeMap<String, BTreeSet<String>>,
}

/// What is known of one server's names.
#[derive(Debug, Default)]
pub struct Names {
    /// `None` until the server has been asked.
    pub catalog: Option<Catalog>,
    applications: BTreeSet<String>,
}

impl Catalog {
    pub fn has_role(&self, role: &str) -> bool {
        self.login_roles.contains(role) || self.groups.contains(role)
    }

    /// The login roles in a group, directly or through other roles. A login role is no group.
    pub fn members_of(&self, group: &str) -> BTreeSet<String> {
        let mut found = BTreeSet::new();
        let mut next = Vec::from_iter(self.groups.get(group));
        while let Some(role) = next.pop() {
            next.extend(
                self.members.get(role).into_iter().flatten().filter(|it| found.insert(*it)),
            );
        }
        found.into_iter().filter(|role| self.login_roles.contains(*role)).cloned().collect()
    }
}

impl Names {
    /// Returns whether it is new.
    pub fn note_application(&mut self, name: &str) -> bool {
        self.applications.len() < MOST_APPLICATIONS
            && !self.applications.contains(name)
            && self.applications.insert(name.into())
    }

    /// `classes`, with the members of each group role filled in.
    pub fn resolve(&self, classes: &[Class]) -> Vec<Class> {
        let resolve = |class: &Class| {
            let named = self.catalog.as_ref().zip(class.role.as_ref());
            let members = named.map(|(catalog, role)| catalog.members_of(role));
            Class { members: members.unwrap_or_default(), ..class.clone() }
        };
        classes.iter().map(resolve).collect()
    }

    /// One for each class that can match nothing as the server is now.
    pub fn warnings(&self, classes: &[Class]) -> Vec<String> {
        let warning = |class: &Class| {
            Some(format!("the class `{}` matches nothing: {}", class.name, self.lack(class)?))
        };
        classes.iter().filter_map(warning).collect()
    }

    fn lack(&self, class: &Class) -> Option<String> {
        let hint = |near: Option<&String>| {
            near.map(|near| format!("; did you mean `{near}`?")).unwrap_or_default()
        };
        if let Some(catalog) = &self.catalog {
            let Catalog { databases, login_roles, groups, .. } = catalog;
            if let Some(name) = class.database.as_ref().filter(|it| !databases.contains(*it)) {
                let hint = hint(nearest(name, databases));
                return Some(format!("the server has no database `{name}`{hint}"));
            }
            match class.role.as_ref().filter(|it| !login_roles.contains(*it)) {
                Some(name) if !groups.contains(name) => {
                    let hint = hint(nearest(name, login_roles.union(groups)));
                    return Some(format!("the server has no role `{name}`{hint}"));
                }
                Some(name) if catalog.members_of(name).is_empty() => {
                    return Some(format!("neither `{name}` nor any member of it can log in"));
                }
                _ => {}
            }
        }
        // An application may simply not have run yet, so only a near miss is worth a word.
        let has_seen_all = self.applications.len() < MOST_APPLICATIONS;
        let pattern = class.application.as_ref().filter(|_| has_seen_all)?;
        // Names such as pg_dump and pg_dumpall are near, and yet no slip.
        let letters = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
        let is_slip = |name: &&String| strsim::osa_distance(&letters(pattern), &letters(name)) <= 1;
        let near = self.applications.iter().find(is_slip)?;
        (!self.applications.iter().any(|name| fits(pattern, name)))
            .then(|| format!("no session has had the application `{pattern}`{}", hint(Some(near))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(names: &[&str]) -> BTreeSet<String> {
        names.iter().map(|name| (*name).into()).collect()
    }

    fn catalog() -> Catalog {
        let members = [("bi", set(&["ann", "interns"])), ("interns", set(&["bob"]))];
        let members = members.into_iter().chain([("ann", set(&["app"]))]);
        Catalog {
            databases: set(&["shop"]),
            login_roles: set(&["ann", "app", "bob", "analyst"]),
            groups: set(&["bi", "interns", "empty"]),
            members: members.map(|(role, members)| (role.into(), members)).collect(),
        }
    }

    #[test]
    fn a_star_stands_for_any_text() {
        for pattern in ["psql 16", "psql*", "*", "*16", "p*q*6", "psql* 16", "**l*"] {
            assert!(fits(pattern, "psql 16"), "{pattern}");
        }
        for pattern in ["psql", "sql*", "psql 1*16", "p*6*q*", "psql?16"] {
            assert!(!fits(pattern, "psql 16"), "{pattern}");
        }
    }

    #[test]
    fn a_group_has_its_members_at_any_depth_and_a_login_role_only_itself() {
        assert_eq!(catalog().members_of("bi"), set(&["ann", "app", "bob"]));
        assert_eq!(catalog().members_of("ann"), set(&[]));
    }

    #[test]
    fn a_name_that_cannot_match_is_reported_with_the_nearest() {
        let mut names = Names { catalog: Some(catalog()), ..Names::default() };
        names.note_application("psql");
        let lack = |database: Option<&str>, role: Option<&str>, application: Option<&str>| {
            let [database, role, application] =
                [database, role, application].map(|it| it.map(String::from));
            names.lack(&Class { database, role, application, ..Class::default() })
        };
        assert!(lack(Some("Shop"), None, None).unwrap().ends_with("did you mean `shop`?"));
        assert!(lack(None, Some("anlyst"), None).unwrap().ends_with("did you mean `analyst`?"));
        assert!(lack(None, Some("empty"), None).unwrap().contains("any member"));
        assert!(lack(None, None, Some("psql%")).unwrap().ends_with("did you mean `psql`?"));
        assert_eq!(lack(Some("shop"), Some("bi"), Some("psql*")), None);
        assert_eq!(lack(None, None, Some("pg_dump")), None);
    }
}
