//! Whether long queries crowd out short ones, and the class that would part them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use crate::Pid;
use crate::activity::{Kind, Session, State};
use crate::placement::Identity;
use crate::tunables::TUNABLES;

/// Every session at one moment.
pub type Look = BTreeMap<Pid, Session>;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Crowding {
    /// CPUs that long queries wanted, on average.
    pub long_queries: f64,
    /// Sessions that ran nothing but short ones.
    pub short_sessions: usize,
    /// `None` where no name tells the two apart.
    pub class: Option<Suggestion>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Suggestion {
    /// `role`, `application` or `database`.
    pub key: &'static str,
    pub name: String,
}

type Name = fn(&Identity) -> &Option<Arc<str>>;

/// The best first: a role also holds behind a pooler.
const NAMES: [(&str, Name); 3] = [
    ("role", |it| &it.role),
    ("application", |it| &it.application),
    ("database", |it| &it.database),
];

/// The `looks` are some 100 ms apart, and a query that two of them find running is long.
pub fn find(looks: &[Look], cpus: usize) -> Option<Crowding> {
    let (mut long, mut turns) = (BTreeMap::<Pid, (f64, &Identity)>::new(), BTreeMap::new());
    let pairs = looks.len().checked_sub(1).filter(|pairs| *pairs > 0)? as f64;
    for (before, after) in looks.iter().zip(&looks[1..]) {
        for (pid, now) in after {
            let session = now.leader.unwrap_or(*pid);
            let Some((was, is)) = before.get(&session).zip(after.get(&session)) else { continue };
            if is.kind != Kind::Client {
                continue;
            } else if was.statement_start != is.statement_start {
                turns.insert(session, &is.identity);
            } else if now.state == State::Active && now.wait.is_none() {
                long.entry(session).or_insert((0.0, &is.identity)).0 += 1.0 / pairs;
            }
        }
    }
    // A short query that is held up once does not make its session a long one.
    long.retain(|_, (share, _)| *share >= TUNABLES.crowding.long);
    turns.retain(|session, _| !long.contains_key(session));
    let long_queries: f64 = long.values().map(|(share, _)| share).sum();
    if turns.is_empty() || long_queries < TUNABLES.crowding.cpus * cpus as f64 {
        return None;
    }
    let class = NAMES.into_iter().find_map(|(key, name_of)| {
        let short: BTreeSet<_> = turns.values().map(|it| name_of(it)).collect();
        let mut shares = BTreeMap::<&str, f64>::new();
        for (share, identity) in long.values().filter(|(_, it)| !short.contains(name_of(it))) {
            let name = name_of(identity).as_deref().filter(|name| !name.is_empty());
            name.into_iter().for_each(|name| *shares.entry(name).or_default() += share);
        }
        let (name, share) = shares.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
        (share >= long_queries / 2.0).then(|| Suggestion { key, name: name.into() })
    });
    Some(Crowding { long_queries, short_sessions: turns.len(), class })
}

impl Suggestion {
    /// As one of a policy's `classes`. JSON's strings are YAML's too.
    pub fn entry(&self) -> String {
        let name = serde_json::Value::from(&*self.name);
        format!("{{name: long-queries, {}: {name}, weight: 1}}", self.key)
    }
}

/// The line for a policy.
impl fmt::Display for Suggestion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "classes: [{}]", self.entry())
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    /// Each session is a role, an application, and how many looks each of its statements lasts.
    fn looks(sessions: &[(&str, &str, u64)]) -> Vec<Look> {
        let row = |look: u64, &(role, application, length): &(&str, &str, u64)| {
            let [database, role, application] =
                ["shop", role, application].map(|it| Some(it.into()));
            Session {
                identity: Identity { database, role, application },
                state: State::Active,
                statement_start: Some(UNIX_EPOCH + Duration::from_secs(look / length)),
                ..Session::new(Pid(0), Kind::Client)
            }
        };
        (0..11)
            .map(|at| (0..).map(Pid).zip(sessions.iter().map(|it| row(at, it))).collect())
            .collect()
    }

    #[test]
    fn the_name_that_only_the_long_queries_have_is_suggested() {
        let class = |short| {
            let found = find(&looks(&[("bi", "a: \"b\"", 5), ("bi", "a: \"b\"", 99), short]), 2);
            found.unwrap().class.map(|class| class.to_string())
        };
        let line = |pair| Some(format!("classes: [{{name: long-queries, {pair}, weight: 1}}]"));
        assert_eq!(class(("web", "web", 1)), line(r#"role: "bi""#));
        assert_eq!(class(("bi", "web", 1)), line(r#"application: "a: \"b\"""#));
        assert_eq!(class(("bi", "a: \"b\"", 1)), None);
    }

    #[test]
    fn nobody_is_crowded_out_by_few_long_queries_or_where_all_are_long() {
        let (long, short) = (("bi", "bi", 99), ("web", "web", 1));
        assert_eq!(find(&looks(&[long, long, short]), 16), None);
        assert_eq!(find(&looks(&[long, long, long]), 2), None);
        assert_eq!(find(&looks(&[short, short, short]), 2), None);
        assert_eq!(find(&[], 2), None);
    }
}
