//! Damaged input to the parsers. `make fuzz` runs every module called `fuzz` for longer.

mod fuzz {
    use std::time::Duration;

    use numasteer_model::bounds::Bounds;
    use numasteer_model::host::tuned::{self, Profile};
    use numasteer_model::observation::{Cluster, Host, Observation};
    use numasteer_model::placement::decide::{Decider, SteeringPolicy};
    use numasteer_model::placement::{Backend, Identity, Load, Subject, Target, Touch};
    use numasteer_model::policy::{ClusterPolicy, Document, Draft, Facts, Rule};
    use numasteer_model::protocol::{Envelope, RefusalKind, Request};
    use numasteer_model::recording::{Frame, Header, Line, Reader, RecordingError};
    use numasteer_model::topology::Topology;
    use numasteer_model::{Bytes, ClusterName, NodeId, Pid};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    const PROFILE: &str = "[main]\ninclude=base\n[variables]\nsize=4096\n[sysctl]\nvm.swappiness = 3 # low\n\
        kernel.shmmax=>${size}\n[vm]\ntransparent_hugepages=never\n[cpu]\ngovernor=performance|ondemand\n\
        force_latency=cstate.id:1|3\n[disk]\nreadahead=>4096\n[sysfs]\n/sys/kernel/mm/ksm/run=0\n";

    type Edits = Vec<(Index, usize, Vec<u8>)>;

    fn edits() -> impl Strategy<Value = Edits> {
        let scrap = prop_oneof![
            "[\n \"\\\\:,=#${}\\[\\]>|.0-9a-fé-]{0,6}".prop_map(String::into_bytes),
            vec(any::<u8>(), 0..3)
        ];
        vec((any::<Index>(), 0..6usize, scrap), 1..4)
    }

    fn damaged(mut text: Vec<u8>, edits: Edits) -> Vec<u8> {
        for (at, cut, scrap) in edits {
            let at = at.index(text.len());
            text.splice(at..(at + cut).min(text.len()), scrap);
        }
        text
    }

    fn any_call() -> impl Strategy<Value = Envelope> {
        let rule = (any::<[Option<String>; 3]>(), any::<u32>()).prop_map(
            |([database, role, application], node)| Request::Pin {
                rule: Rule { database, role, application, node: NodeId(node) },
            },
        );
        let set = any::<(String, String)>().prop_map(|(key, value)| Request::Set { key, value });
        let cluster = ".{0,12}".prop_map(|name| name.parse().ok());
        let request =
            (cluster, prop_oneof![rule, set, Just(Request::Status), Just(Request::Pause)]);
        prop_oneof![
            4 => request.prop_map(|(cluster, request)| Envelope { cluster, request }),
            1 => any::<Option<u64>>().prop_map(|from| Request::Observations { from }.into()),
        ]
    }

    /// Two busy clusters on two nodes.
    fn frame(second: u64) -> Frame {
        let topology = Topology::uniform(2, 2, Bytes::gib(4));
        let identity = Identity { database: Some("shop".into()), ..Identity::default() };
        let backend = |pid| {
            let (identity, load) = (identity.clone(), Load { running: 0.9, waiting: 0.3 });
            Backend {
                pid: Pid(pid),
                identity,
                leader: (pid == 3).then_some(Pid(1)),
                pooler: None,
                born_on: Some(NodeId(0)),
                load,
            }
        };
        let touch = |pid| Touch {
            pid: Pid(pid),
            cpu_node: NodeId(0),
            memory_node: NodeId(1),
            target: Target::Data(Subject::Range(pid)),
        };
        let cluster = Cluster {
            bounds: Bounds { cpus: topology.online_cpus(), memory: None },
            backends: [1, 2, 3].map(backend).into(),
            by_hand: [(Pid(2), "1".parse().unwrap())].into(),
            touches: [1, 2].map(touch).into(),
            segment_bytes: Bytes::mib(64),
            segment_on: [(NodeId(1), Bytes::mib(64))].into(),
            can_move_pages: true,
            tps: Some(100.0),
            ..Cluster::default()
        };
        let (names, plain, mut ruled) =
            (["a", "b"].map(ClusterName::like), ClusterPolicy::default(), ClusterPolicy::default());
        ruled.pools.rules.push(Rule {
            database: Some("shop".into()),
            role: None,
            application: None,
            node: NodeId(1),
        });
        let host = Host {
            idle: topology.online_cpus().iter().map(|cpu| (cpu, 0.5)).collect(),
            room: [0, 1].map(|node| (NodeId(node), Bytes::gib(1))).into(),
            topology: topology.into(),
            ..Host::default()
        };
        let clusters = names.clone().map(|name| (name, cluster.clone())).into();
        Frame {
            observation: Observation {
                at: Duration::from_secs(11 * second),
                unix_time: 1,
                host,
                clusters,
            },
            policy: SteeringPolicy::new(&plain, names.iter().zip([&plain, &ruled])),
            decisions: Vec::new(),
        }
    }

    fn lines() -> Vec<Value> {
        let frames = (0..4).map(|second| json!(Line::Frame(Box::new(frame(second)))));
        let header = json!(Header::new("0", Facts::default(), true));
        [header].into_iter().chain(frames).chain([json!(Line::End { frames: 4 })]).collect()
    }

    fn file(lines: &[Value]) -> Vec<u8> {
        lines.iter().flat_map(|line| format!("{line}\n").into_bytes()).collect()
    }

    /// Gives the number of frames.
    fn replay(file: &[u8]) -> Result<usize, RecordingError> {
        let (mut reader, mut decider, mut frames) = (Reader::open(file)?, Decider::default(), 0);
        while let Some(frame) = reader.next_frame()? {
            let desired = decider.decide(&frame.policy, &frame.observation);
            assert!(desired.clusters.keys().eq(frame.observation.clusters.keys()));
            frames += 1;
        }
        Ok(frames)
    }

    /// The JSON pointer of every value in it.
    fn pointers(value: &Value, at: String) -> Vec<String> {
        let inside: Vec<(String, &Value)> = match value {
            Value::Object(fields) => fields.iter().map(|(key, it)| (key.clone(), it)).collect(),
            Value::Array(items) => (0..).map(|index: u32| index.to_string()).zip(items).collect(),
            _ => Vec::new(),
        };
        let below = inside.into_iter().flat_map(|(key, it)| pointers(it, format!("{at}/{key}")));
        below.chain([at.clone()]).collect()
    }

    fn odd_values() -> Vec<Value> {
        let values = json!([null, true, -1, 0, 1, 2, 7, 255, 1e14, 1e300, u32::MAX, u64::MAX, "", "0-65535", [], [0], [9], {}, {"only": []}, {"only": [9]}, "confine", "spread"]);
        values.as_array().unwrap().clone()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn a_call_is_one_line_and_comes_back_whole(call in any_call()) {
            let line = call.encode().unwrap();
            prop_assert_eq!(line.iter().position(|&byte| byte == b'\n'), Some(line.len() - 1));
            prop_assert_eq!(Envelope::decode(&line), Ok(call));
        }

        #[test]
        fn a_damaged_call_is_refused_or_is_some_other_call(call in any_call(), edits in edits()) {
            match Envelope::decode(&damaged(call.encode().unwrap(), edits)) {
                Ok(other) => prop_assert_eq!(Envelope::decode(&other.encode().unwrap()), Ok(other)),
                Err(refusal) => prop_assert!([RefusalKind::BadInput, RefusalKind::Version].contains(&refusal.kind)),
            }
        }

        #[test]
        fn a_damaged_profile_is_refused_or_gives_a_valid_policy(edits in edits()) {
            let text = String::from_utf8_lossy(&damaged(PROFILE.into(), edits)).into_owned();
            prop_assert!(Profile::parse(PROFILE).is_ok());
            if let Ok(profile) = Profile::parse(&text) {
                let policy = tuned::import("any", &profile, &|_| Ok(())).policy;
                let facts = Facts { memory: Bytes::gib(1), ..Facts::default() };
                let mut draft = Draft::new(&facts);
                let read = Document::parse("import", &policy).and_then(|it| draft.merge(&it)).and_then(|()| draft.finish());
                prop_assert!(read.is_ok(), "{read:?} from {policy}");
            }
        }

        #[test]
        fn a_recording_that_is_cut_anywhere_is_refused(cut in any::<Index>()) {
            let file = file(&lines());
            let refusal = replay(&file[..cut.index(file.len())]).unwrap_err();
            prop_assert!(matches!(refusal, RecordingError::CutShort { .. } | RecordingError::NotARecording), "{}", refusal);
        }

        #[test]
        fn a_damaged_recording_is_refused_or_replayed_whole(edits in edits()) {
            prop_assert!(matches!(replay(&damaged(file(&lines()), edits)), Ok(4) | Err(_)));
        }

        /// From some frame on, so that what was learnt before meets what cannot be.
        #[test]
        fn a_recording_of_impossible_things_is_refused_or_replayed_whole(
            from in 1..5usize,
            changes in vec((any::<Index>(), select(odd_values())), 1..4),
        ) {
            let mut lines = lines();
            let places = pointers(&lines[1], String::new());
            for (place, value) in changes {
                let places = lines[from..5].iter_mut().filter_map(|it| it.pointer_mut(place.get::<String>(&places)));
                places.for_each(|place| *place = value.clone());
            }
            prop_assert!(matches!(replay(&file(&lines)), Ok(4) | Err(_)));
        }
    }

    #[test]
    fn a_sound_recording_is_replayed_and_a_newer_one_is_named() {
        let mut lines = lines();
        assert_eq!(replay(&file(&lines)).unwrap(), 4);
        lines[0]["version"] = 2.into();
        assert!(matches!(replay(&file(&lines)), Err(RecordingError::Newer(2))));
    }
}
