//! What a server process's title says about it, which needs no SQL.
//!
//! Names in a title are users' text with nothing to mark where they end. So a title only says what
//! kind of process this is; names come from `pg_stat_activity`.

use numasteer_model::Pid;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Client,
    ParallelWorker {
        leader: Pid,
    },
    /// The checkpointer, a WAL process, autovacuum and the like.
    Helper,
}

/// `None` for a process that has not set its title yet.
pub fn kind_of(title: &str) -> Option<Kind> {
    let description = title.strip_prefix("postgres: ")?;
    let words: Vec<&str> = description.split(' ').collect();
    let is_address = |word: &&str| {
        let port = word.strip_suffix(')').and_then(|word| word.rsplit_once('('));
        *word == "[local]" || port.is_some_and(|(_, port)| port.parse::<u16>().is_ok())
    };
    // `cluster_name`, if set, comes first and ends with a colon.
    let opens_with =
        |name: &str| description.starts_with(name) || description.contains(&format!(": {name}"));
    if words.iter().any(is_address) {
        return Some(if opens_with("walsender ") { Kind::Helper } else { Kind::Client });
    }
    let leader = description.split_once("parallel worker for PID ");
    let leader = leader.and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    Some(leader.map_or(Kind::Helper, |pid| Kind::ParallelWorker { leader: Pid(pid) }))
}

/// Whether a helper is the WAL writer or the checkpointer.
pub fn follows_the_wal(title: &str) -> bool {
    let description = title.rsplit(": ").next().unwrap_or_default();
    matches!(description.split(' ').next(), Some("walwriter" | "checkpointer"))
}

pub fn is_checkpointer(title: &str) -> bool {
    let description = title.rsplit(": ").next().unwrap_or_default();
    kind_of(title) == Some(Kind::Helper) && description.split(' ').next() == Some("checkpointer")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn titles_give_the_kind_of_process() {
        let cases = [
            ("postgres: app shop [local] idle", Some(Kind::Client)),
            ("postgres: 15/main: checkpointer a b ::1(40312) SELECT", Some(Kind::Client)),
            ("postgres: 15/main: checkpointer", Some(Kind::Helper)),
            ("postgres: 15/main: walsender rep 192.0.2.1(5000) streaming 0/3", Some(Kind::Helper)),
            ("postgres: autovacuum worker shop", Some(Kind::Helper)),
            (
                "postgres: parallel worker for PID 42",
                Some(Kind::ParallelWorker { leader: Pid(42) }),
            ),
            ("/usr/lib/postgresql/15/bin/postgres", None),
        ];
        for (title, kind) in cases {
            assert_eq!(kind_of(title), kind, "{title}");
        }
    }
}
