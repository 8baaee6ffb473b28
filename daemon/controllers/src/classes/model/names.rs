//! The names that a server has, and what they mean for its classes.

use std::collections::BTreeSet;

use super::Class;
use super::catalog::Catalog;
use super::pattern::fits;
use crate::policy::nearest;

/// Clients choose their application names, so only this many are remembered.
const MOST_APPLICATIONS: usize = 256;

/// The application names that one server has had.
#[derive(Debug, Default)]
pub struct Names {
    applications: BTreeSet<String>,
}

impl Catalog {
    fn lack_of_database(&self, name: &str) -> Option<String> {
        (!self.databases.contains(name)).then(|| {
            format!("the server has no database `{name}`{}", hint(nearest(name, &self.databases)))
        })
    }

    fn lack_of_role(&self, name: &str) -> Option<String> {
        let Self { login_roles, groups, .. } = self;
        if login_roles.contains(name) || login_roles.iter().any(|it| self.is_member(it, name)) {
            None
        } else if groups.contains(name) {
            Some(format!("neither `{name}` nor any member of it can log in"))
        } else {
            let hint = hint(nearest(name, login_roles.union(groups)));
            Some(format!("the server has no role `{name}`{hint}"))
        }
    }
}

impl Names {
    /// Returns whether it is new.
    pub fn note_application(&mut self, name: &str) -> bool {
        self.applications.len() < MOST_APPLICATIONS
            && !self.applications.contains(name)
            && self.applications.insert(name.into())
    }

    /// One for each name in a class that matches nothing as the server is now.
    pub fn warnings(&self, classes: &[Class], catalog: Option<&Catalog>) -> Vec<String> {
        let mut warnings = Vec::new();
        for class in classes {
            let mut check = |names: &[String], lack: &dyn Fn(&str) -> Option<String>| {
                let lacks: Vec<String> = names.iter().filter_map(|name| lack(name)).collect();
                let what = if lacks.len() == names.len() { "" } else { "has a name that " };
                let line =
                    |lack| format!("the class `{}` {what}matches nothing: {lack}", class.name);
                warnings.extend(lacks.iter().map(line));
            };
            check(&class.databases, &|name| catalog?.lack_of_database(name));
            check(&class.roles, &|name| catalog?.lack_of_role(name));
            check(&class.applications, &|pattern| self.lack_of_application(pattern));
        }
        warnings
    }

    /// An application may simply not have run yet, so only a near miss is worth a word.
    fn lack_of_application(&self, pattern: &str) -> Option<String> {
        let has_seen_all = self.applications.len() < MOST_APPLICATIONS;
        if !has_seen_all || self.applications.iter().any(|name| fits(pattern, name)) {
            return None;
        }
        // Names such as pg_dump and pg_dumpall are near, and yet no slip.
        let letters = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
        let is_slip = |name: &&String| strsim::osa_distance(&letters(pattern), &letters(name)) <= 1;
        let near = self.applications.iter().find(is_slip)?;
        Some(format!("no session has had the application `{pattern}`{}", hint(Some(near))))
    }
}

fn hint(near: Option<&String>) -> String {
    near.map(|near| format!("; did you mean `{near}`?")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(names: &[&str]) -> BTreeSet<String> {
        names.iter().map(|name| (*name).into()).collect()
    }

    fn catalog() -> Catalog {
        let granted = [("ann", "bi"), ("interns", "bi"), ("bob", "interns"), ("app", "ann")];
        Catalog {
            databases: set(&["shop"]),
            login_roles: set(&["ann", "app", "bob", "analyst"]),
            groups: set(&["bi", "interns", "empty"]),
            granted: granted.map(|(role, group)| (role.into(), set(&[group]))).into(),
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
        let is_in =
            |group| ["ann", "app", "bob", "analyst"].map(|it| catalog().is_member(it, group));
        assert_eq!(is_in("bi"), [true, true, true, false]);
        assert_eq!(is_in("ann"), [false; 4]);
    }

    #[test]
    fn a_name_that_cannot_match_is_reported_with_the_nearest() {
        let mut names = Names::default();
        names.note_application("psql");
        let warning = |lists: [&[&str]; 3]| {
            let [databases, roles, applications] = lists.map(|it| Vec::from_iter(set(it)));
            let class = Class { databases, roles, applications, ..Class::default() };
            names.warnings(&[class], Some(&catalog())).concat()
        };
        assert!(warning([&["Shop"], &[], &[]]).ends_with("did you mean `shop`?"));
        assert!(warning([&[], &["anlyst"], &[]]).ends_with("did you mean `analyst`?"));
        assert!(warning([&[], &["bi", "anlyst"], &[]]).contains("has a name that matches nothing"));
        assert!(warning([&[], &["empty"], &[]]).contains("any member"));
        assert!(warning([&[], &[], &["psql%"]]).ends_with("did you mean `psql`?"));
        assert_eq!(warning([&["shop"], &["bi"], &["psql*", "pg_dump"]]), "");
    }
}
