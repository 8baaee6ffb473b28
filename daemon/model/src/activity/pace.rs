//! How often a server is sampled.

use std::time::Duration;

use super::{Connections, Source};

const BUSY: Duration = Duration::from_millis(100);
const IDLE: Duration = Duration::from_secs(1);
/// So that a new connection has its weight within 0.3 s.
const LONGEST_WITH_CLASSES: Duration = Duration::from_millis(240);
/// The share of one CPU that all clusters' samples may take. Each costs more with every slot and
/// every session at work.
const BUDGET: f64 = 0.003;
/// What a sample costs besides: waking for it, and handing it on.
const WAKING: Duration = Duration::from_micros(50);

/// From so many clients, a busy server's samples may be as far apart as those by SQL. Where all of
/// them work between two samples, one a second would take three times the budget.
const MANY_CLIENTS: u32 = 2000;

/// By SQL: the least and the most with classes, and what each client adds.
const SQL_WITH_CLASSES: (Duration, Duration) =
    (Duration::from_millis(250), Duration::from_millis(800));
const SQL_FOR_EACH_CLIENT: Duration = Duration::from_micros(250);
const SQL_BUSY: Duration = Duration::from_secs(2);
const SQL_IDLE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug)]
pub struct Pace {
    pub source: Source,
    pub connections: Connections,
    pub is_busy: bool,
    pub has_classes: bool,
    /// The CPU time of a sample.
    pub cost: Duration,
    /// On this host.
    pub clusters: u32,
}

impl Pace {
    pub fn interval(self) -> Duration {
        let (shortest, longest) = SQL_WITH_CLASSES;
        match (self.source, self.has_classes, self.is_busy) {
            (Source::Segment, true, true) => self.while_busy().min(LONGEST_WITH_CLASSES),
            (Source::Segment, true, false) => LONGEST_WITH_CLASSES,
            (Source::Segment, false, true) => self.while_busy(),
            (Source::Segment, false, false) => IDLE,
            (Source::Sql, true, true) => {
                (SQL_FOR_EACH_CLIENT * self.connections.clients).clamp(shortest, longest)
            }
            (Source::Sql, true, false) => longest,
            (Source::Sql, false, true) => SQL_BUSY,
            (Source::Sql, false, false) => SQL_IDLE,
        }
    }

    fn while_busy(self) -> Duration {
        let longest = if self.connections.clients >= MANY_CLIENTS { SQL_BUSY } else { IDLE };
        ((self.cost + WAKING) * self.clusters).div_f64(BUDGET).clamp(BUSY, longest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dear_samples_are_taken_less_often_but_classes_never_wait_long() {
        let milliseconds = |microseconds, clusters, is_busy, has_classes| {
            let (source, connections) = (Source::Segment, Connections::default());
            let cost = Duration::from_micros(microseconds);
            Pace { source, connections, is_busy, has_classes, cost, clusters }
                .interval()
                .as_millis()
        };
        assert_eq!(milliseconds(100, 1, true, false), 100);
        assert_eq!(milliseconds(100, 1, false, false), 1000);
        assert_eq!(milliseconds(1150, 1, true, false), 400);
        assert_eq!(milliseconds(70, 20, true, false), 800);
        assert_eq!(milliseconds(2000, 20, true, false), 1000);
        assert_eq!(milliseconds(2000, 20, true, true), 240);
        assert_eq!(milliseconds(100, 1, false, true), 240);
    }

    #[test]
    fn thousands_of_clients_that_all_work_are_sampled_every_two_seconds() {
        let seconds = |clients| {
            let connections = Connections { clients, ..Connections::default() };
            let (source, cost) = (Source::Segment, Duration::from_millis(9));
            Pace { source, connections, is_busy: true, has_classes: false, cost, clusters: 1 }
                .interval()
                .as_secs()
        };
        assert_eq!([300, 3000].map(seconds), [1, 2]);
    }
}
