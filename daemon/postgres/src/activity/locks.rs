//! Which holders of a heavyweight lock are in the way.

use numasteer_model::Pid;
use numasteer_model::activity::LockWait;

/// In the order of their numbers, from 1, each with the modes that it conflicts with.
const MODES: [(&str, &[u32]); 8] = [
    ("AccessShareLock", &[8]),
    ("RowShareLock", &[7, 8]),
    ("RowExclusiveLock", &[5, 6, 7, 8]),
    ("ShareUpdateExclusiveLock", &[4, 5, 6, 7, 8]),
    ("ShareLock", &[3, 4, 6, 7, 8]),
    ("ShareRowExclusiveLock", &[3, 4, 5, 6, 7, 8]),
    ("ExclusiveLock", &[2, 3, 4, 5, 6, 7, 8]),
    ("AccessExclusiveLock", &[1, 2, 3, 4, 5, 6, 7, 8]),
];

/// One lock's processes, each with a mode.
#[derive(Default)]
pub struct Queue {
    pub waiting: Vec<(Pid, u32)>,
    pub holding: Vec<(Pid, u32)>,
}

pub fn mode_named(name: &str) -> Option<u32> {
    (1..).zip(MODES).find(|(_, mode)| mode.0 == name).map(|(number, _)| number)
}

/// The modes whose bits are set.
pub fn modes_in(mask: u32) -> impl Iterator<Item = u32> {
    (1..=MODES.len() as u32).filter(move |mode| mask & (1 << mode) != 0)
}

impl Queue {
    pub fn into_wait(self) -> LockWait {
        let is_in_the_way = |&&(holder, held): &&(Pid, u32)| {
            let conflicts = MODES.get((held as usize).wrapping_sub(1)).map_or(&[][..], |it| it.1);
            (self.waiting.iter())
                .any(|(waiter, mode)| *waiter != holder && conflicts.contains(mode))
        };
        let mut holders: Vec<Pid> =
            self.holding.iter().filter(is_in_the_way).map(|&(pid, _)| pid).collect();
        holders.sort_unstable();
        holders.dedup();
        LockWait { waiters: self.waiting.iter().map(|&(pid, _)| pid).collect(), holders }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_holder_whose_mode_conflicts_with_anothers_is_in_the_way() {
        let [reads, writes, share] = ["AccessShareLock", "RowExclusiveLock", "ShareLock"]
            .map(|name| mode_named(name).unwrap());
        let holding = vec![(Pid(1), reads), (Pid(2), writes), (Pid(3), writes)];
        let queue = Queue { waiting: vec![(Pid(3), share)], holding };
        assert_eq!(queue.into_wait().holders, [Pid(2)]);
    }
}
