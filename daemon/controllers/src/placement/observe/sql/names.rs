//! The names of relations, and which of them are worth a session now.
//!
//! A name takes a session in the relation's own database. Names are only for showing, so on a
//! server with hundreds of databases they wait their turn.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use numasteer_model::back_off::BackOff;
use numasteer_model::ids::Oid;
use numasteer_model::placement::Relation;

/// After the first few, one database is visited this often.
const BETWEEN_VISITS: Duration = Duration::from_secs(10);
const VISITS_SAVED: u32 = 12;
const VISITS_A_TIME: usize = 4;
const RETRY: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(3600));
const MOST_NAMES: usize = 16_384;

pub struct RelationNames {
    known: BTreeMap<Relation, Entry>,
    /// When the visits made so far will have been paid for.
    paid_at: Instant,
    created: Instant,
}

struct Entry {
    name: Option<String>,
    last_wanted: Instant,
    /// While it has no name.
    back_off: BackOff,
    is_due: bool,
}

impl RelationNames {
    pub fn new(now: Instant) -> Self {
        Self { known: BTreeMap::new(), paid_at: now, created: now }
    }

    pub fn of(&self, relation: Relation) -> Option<&str> {
        self.known.get(&relation)?.name.as_deref()
    }

    /// Those of `wanted`, which has the hottest first, that may be asked about now.
    pub fn worth_asking(&mut self, wanted: &[Relation], now: Instant) -> Vec<Relation> {
        let owed = self.paid_at.saturating_duration_since(now).div_duration_f64(BETWEEN_VISITS);
        let visits = VISITS_A_TIME.min(VISITS_SAVED.saturating_sub(owed.ceil() as u32) as usize);
        let mut databases = BTreeSet::new();
        let is_worth_it = |relation: &Relation| {
            let is_new = self.known.get_mut(relation).is_none_or(|entry| {
                entry.last_wanted = now;
                entry.is_due
            });
            if is_new && databases.len() < visits {
                databases.insert(relation.database);
            }
            is_new && databases.contains(&relation.database)
        };
        wanted.iter().copied().filter(is_worth_it).collect()
    }

    pub fn note_asked(&mut self, relations: &[Relation], now: Instant) {
        let databases: BTreeSet<Oid> = relations.iter().map(|it| it.database).collect();
        self.paid_at = self.paid_at.max(now) + BETWEEN_VISITS * databases.len() as u32;
    }

    pub fn learn(&mut self, answers: Vec<(Relation, Option<String>)>, now: Instant) {
        for (relation, name) in answers {
            let mut back_off = self.known.get(&relation).map(|it| it.back_off).unwrap_or_default();
            back_off.fail(now - self.created, RETRY);
            let entry = Entry { name, last_wanted: now, back_off, is_due: false };
            self.known.insert(relation, entry);
        }
        while self.known.len() > MOST_NAMES {
            let coldest = self.known.iter().min_by_key(|(_, entry)| entry.last_wanted);
            let Some((&relation, _)) = coldest else { break };
            self.known.remove(&relation);
        }
    }

    pub fn retry_nameless(&mut self, now: Instant) {
        for entry in self.known.values_mut() {
            entry.is_due = entry.name.is_none() && entry.back_off.allows(now - self.created);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asks every 2 s for `minutes`, and gives the sessions that each minute took.
    fn sessions(minutes: u32, name: Option<&str>, hot: impl Fn(u32) -> Vec<u32>) -> Vec<usize> {
        let start = Instant::now();
        let mut names = RelationNames::new(start);
        let mut round = |round: u32| {
            let now = start + Duration::from_secs(2) * round;
            let relation = |database| Relation { database: Oid(database), file: Oid(20_000) };
            names.retry_nameless(now);
            let wanted: Vec<Relation> = hot(round).into_iter().map(relation).collect();
            let asked = names.worth_asking(&wanted, now);
            names.note_asked(&asked, now);
            names.learn(asked.iter().map(|it| (*it, name.map(String::from))).collect(), now);
            asked.len()
        };
        (0..minutes).map(|minute| (0..30).map(|n| round(minute * 30 + n)).sum()).collect()
    }

    #[test]
    fn five_hundred_busy_databases_are_visited_at_a_bounded_rate_and_only_once() {
        let in_turn = |round| (0..12).map(|n| 1 + (round * 13 + n) % 500).collect();
        let by_minute = sessions(180, Some("public.t"), in_turn);
        // Six a minute, and the dozen that a lull saves up.
        for minutes in [1, 10, 60] {
            let most = by_minute.windows(minutes).map(|counts| counts.iter().sum::<usize>()).max();
            assert!(most <= Some(12 + 6 * minutes), "{most:?} in {minutes} minutes");
        }
        assert_eq!(by_minute.iter().sum::<usize>(), 500);
    }

    #[test]
    fn a_relation_with_no_name_is_asked_about_ever_more_rarely() {
        assert_eq!(sessions(10, None, |_| vec![1]), [3, 1, 1, 0, 0, 1, 0, 0, 0, 0]);
    }

    #[test]
    fn a_full_cache_keeps_the_names_in_use() {
        let (start, later) = (Instant::now(), Instant::now() + RETRY.0);
        let relation = |file| Relation { database: Oid(5), file: Oid(file) };
        let named = |file| (relation(file), Some(format!("t{file}")));
        let mut names = RelationNames::new(start);
        names.learn((0..MOST_NAMES as u32).map(named).collect(), start);
        assert_eq!(names.worth_asking(&[relation(0)], later), []);
        names.learn(vec![named(u32::MAX)], later);
        assert_eq!((names.of(relation(0)), names.known.len()), (Some("t0"), MOST_NAMES));
    }
}
