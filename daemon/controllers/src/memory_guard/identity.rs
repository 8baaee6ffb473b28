//! Who a backend is, and whether it may be signalled. The feed of activity says so where it can,
//! and otherwise the process's title.

use std::time::SystemTime;

use numasteer_linux::steering::process;
use numasteer_model::Pid;
use numasteer_model::activity::{Kind, Session, State};
use numasteer_model::classes::{Class, classify};
use numasteer_model::incident::Culprit;
use numasteer_postgres::title;

use crate::activity::Feed;

#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub culprit: Culprit,
    /// Its place among the policy's classes.
    pub class: Option<usize>,
    pub is_idle: bool,
    pub is_protected: bool,
}

impl Identity {
    /// Unless the class has to be up to date, the feed's last sample will do beside a title that
    /// says what the backend does. A new reading has to wait for the feed's own thread.
    pub fn read(pid: Pid, feed: &Feed, classes: &[Class], needs_class: bool) -> Self {
        let title = process::title(pid).unwrap_or_default();
        let doing = clients_activity(&title).filter(|it| !it.is_empty() && !needs_class);
        let session = match doing {
            Some(_) => feed.with_sessions(|all| all.get(&pid).cloned()),
            None => feed.session(pid),
        };
        let session = session.ok().flatten();
        let class = |it| classify(classes, it, feed.catalog().as_deref(), SystemTime::now());
        let identity = Self::of(pid, &title, session.as_ref());
        Self {
            class: session.as_ref().and_then(class),
            is_idle: doing.map_or(identity.is_idle, |it| it.starts_with("idle")),
            ..identity
        }
    }

    fn of(pid: Pid, title: &str, session: Option<&Session>) -> Self {
        let doing = clients_activity(title);
        // No title tells a VACUUM by hand against wraparound from another. A cancel while a commit
        // waits for a synchronous standby would have it reported as done without that standby.
        let must_finish =
            doing.is_some_and(|it| it.starts_with("VACUUM") || it.contains("waiting for "));
        let culprit = Culprit { pid: Some(pid), ..Culprit::default() };
        let Some(session) = session else {
            let is_idle = doing.is_some_and(|it| it.starts_with("idle"));
            return Self {
                culprit,
                class: None,
                is_idle,
                is_protected: doing.is_none() || must_finish,
            };
        };
        let name =
            |name: &Option<_>| name.as_deref().map(str::to_owned).filter(|it| !it.is_empty());
        let may_be_vacuum = session.is_maintenance && doing.is_none_or(str::is_empty);
        Self {
            culprit: Culprit {
                database: name(&session.identity.database),
                role: name(&session.identity.role),
                application: name(&session.identity.application),
                query_id: session.query_id,
                ..culprit
            },
            class: None,
            is_idle: session.state != State::Active,
            is_protected: session.kind != Kind::Client
                || session.is_vital
                || session.wait.as_ref().is_some_and(|wait| wait.is("SyncRep"))
                || must_finish
                || may_be_vacuum
                // It is exiting.
                || title.is_empty(),
        }
    }
}

/// What follows the client's address, such as `idle` or `SELECT`. `None` unless the title proves a
/// client's backend. Names come before the address, and may look like one.
fn clients_activity(title: &str) -> Option<&str> {
    // A database's name ends the title of an autovacuum worker.
    if title::kind_of(title) != Some(title::Kind::Client) || title.contains(": autovacuum worker ")
    {
        return None;
    }
    let is_in_state = |at: &usize| !title[..*at].ends_with("(aborted");
    let address_end = title.rmatch_indices([')', ']']).map(|(at, _)| at).find(is_in_state)?;
    Some(title[address_end + 1..].trim_start())
}

#[cfg(test)]
mod tests {
    use numasteer_model::activity::Wait;

    use super::*;

    #[test]
    fn with_no_feed_only_a_title_that_proves_a_client_allows_a_signal() {
        let judged = |title: &str| {
            let identity = Identity::of(Pid(1), &format!("postgres: {title}"), None);
            (!identity.is_protected).then_some(identity.is_idle)
        };
        for (title, is_idle) in [
            ("app shop [local] SELECT", Some(false)),
            ("app shop [local]", Some(false)),
            ("15/main: app shop ::1(40312) idle in transaction (aborted)", Some(true)),
            ("app [local] VACUUM 192.0.2.1(5000) SELECT", Some(false)),
            ("app shop [local] VACUUM", None),
            ("app shop [local] COMMIT waiting for 0/3000148", None),
            ("walsender rep 192.0.2.1(5000) streaming 0/3", None),
            ("autovacuum worker shop", None),
            ("15/main: autovacuum worker shop(1)", None),
            ("logical replication worker for subscription 16390", None),
            ("parallel worker for PID 42", None),
            ("startup recovering 000000010000000000000003", None),
            ("checkpointer", None),
        ] {
            assert_eq!(judged(title), is_idle, "{title}");
        }
    }

    #[test]
    fn the_feed_has_the_last_word_on_what_a_process_is() {
        let client = Session::new(Pid(1), Kind::Client);
        let is_protected =
            |title, session| Identity::of(Pid(1), title, Some(&session)).is_protected;
        assert!(!is_protected("postgres: walsender shop [local] SELECT", client.clone()));
        let title = "postgres: app shop [local]";
        assert!(is_protected(title, Session::new(Pid(1), Kind::Background)));
        assert!(is_protected(title, Session { is_maintenance: true, ..client.clone() }));
        assert!(is_protected(
            title,
            Session { wait: Some(Wait::named("IPC", "SyncRep")), ..client }
        ));
    }
}
