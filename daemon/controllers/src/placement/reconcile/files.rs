//! Which part of which relation's file is looked for in the page cache next.
//!
//! A backend caches what it reads on its own node. So a file is gone over once for each home that
//! its relation gets, and then only rarely, for what autovacuum or a backup has read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use numasteer_model::placement::Relation;
use numasteer_model::{Bytes, NodeId};

const PAGES_A_SLICE: u64 = 512;
const AGAIN_AFTER: Duration = Duration::from_secs(3600);
/// PostgreSQL splits a relation into files of this size.
const FILE: Bytes = Bytes::gib(1);

#[derive(Default)]
pub struct Files {
    homes: BTreeMap<Relation, Progress>,
    now: Duration,
}

struct Progress {
    home: NodeId,
    /// The first page that is yet to be looked at, counted through all of the relation's files.
    page: u64,
    due: Duration,
}

#[derive(Debug, PartialEq)]
pub struct Slice {
    pub relation: Relation,
    /// Inside the data directory. A relation in another tablespace is not found there.
    pub path: PathBuf,
    pub pages: Range<u64>,
    pub home: NodeId,
}

impl Files {
    pub fn aim(&mut self, homes: impl Iterator<Item = (Relation, NodeId)>, now: Duration) {
        let mut earlier = std::mem::take(&mut self.homes);
        for (relation, home) in homes {
            let known = earlier.remove(&relation).filter(|progress| progress.home == home);
            self.homes.insert(relation, known.unwrap_or(Progress { home, page: 0, due: now }));
        }
        self.now = now;
    }

    pub fn next_slice(&self, page_size: Bytes) -> Option<Slice> {
        let (&relation, progress) = self.homes.iter().find(|(_, it)| it.due <= self.now)?;
        let a_file = FILE.0 / page_size.0;
        let suffix = Some(progress.page / a_file).filter(|&number| number > 0);
        let suffix = suffix.map(|number| format!(".{number}")).unwrap_or_default();
        let first = progress.page % a_file;
        Some(Slice {
            relation,
            path: format!("base/{}/{}{suffix}", relation.database, relation.file).into(),
            pages: first..first + PAGES_A_SLICE,
            home: progress.home,
        })
    }

    pub fn has_work(&self) -> bool {
        self.homes.values().any(|progress| progress.due <= self.now)
    }

    pub fn slice_is_done(&mut self, relation: Relation) {
        self.homes.entry(relation).and_modify(|progress| progress.page += PAGES_A_SLICE);
    }

    pub fn relation_is_done(&mut self, relation: Relation) {
        let due = self.now + AGAIN_AFTER;
        self.homes.entry(relation).and_modify(|it| (it.page, it.due) = (0, due));
    }
}

#[cfg(test)]
mod tests {
    use numasteer_model::ids::Oid;

    use super::*;

    const TABLE: Relation = Relation { database: Oid(5), file: Oid(20_000) };

    #[test]
    fn a_relation_is_gone_over_through_its_files_once_for_each_home() {
        let mut files = Files::default();
        let mut next_under = |node, second, work: &dyn Fn(&mut Files)| {
            files.aim([(TABLE, NodeId(node))].into_iter(), Duration::from_secs(second));
            work(&mut files);
            let slice = files.next_slice(Bytes::kib(4))?;
            Some(format!("{} {:?}", slice.path.display(), slice.pages))
        };
        let past_a_gigabyte = |files: &mut Files| (0..513).for_each(|_| files.slice_is_done(TABLE));
        assert_eq!(next_under(0, 0, &past_a_gigabyte).unwrap(), "base/5/20000.1 512..1024");
        assert_eq!(next_under(0, 1, &|files| files.relation_is_done(TABLE)), None);
        assert_eq!(next_under(0, 60, &|_| ()), None);
        assert_eq!(next_under(1, 61, &|_| ()).unwrap(), "base/5/20000 0..512");
    }

    #[test]
    fn a_file_has_fewer_slices_on_a_kernel_with_64_kb_pages() {
        let mut files = Files::default();
        files.aim([(TABLE, NodeId(0))].into_iter(), Duration::ZERO);
        (0..33).for_each(|_| files.slice_is_done(TABLE));
        let slice = files.next_slice(Bytes::kib(64)).unwrap();
        assert_eq!((slice.path.to_str(), slice.pages), (Some("base/5/20000.1"), 512..1024));
    }
}
