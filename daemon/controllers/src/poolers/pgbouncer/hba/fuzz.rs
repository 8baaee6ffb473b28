//! pg_hba.conf as anyone may have left it.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

const WORDS: [&str; 30] = [
    "local",
    "host",
    "hostssl",
    "hostnossl",
    "include",
    "all",
    "\"all\"",
    "app",
    "shop",
    "+staff",
    "@file",
    "/^a",
    "sameuser",
    "samerole",
    "replication",
    "10.0.0.0/8",
    "10.0.0.1",
    "255.0.0.0",
    "::/0",
    "1.2.3.4/99",
    "samenet",
    "a.example",
    "md5",
    "ldap",
    "reject",
    "map=a",
    ",",
    "\"",
    "#",
    "\\",
];

fn any_text() -> impl Strategy<Value = Vec<u8>> {
    let word =
        prop_oneof![9 => select(&WORDS[..]).prop_map(Vec::from), 1 => vec(any::<u8>(), 0..4)];
    let line = (select(&WORDS[..4]), vec(word, 0..7));
    let line = line.prop_map(|(kind, words)| [kind.as_bytes(), b" ", &words.join(&b' ')].concat());
    vec(line, 0..5).prop_map(|lines| lines.join(&b'\n'))
}

/// What `app` is asked for in `shop`, from 10.0.0.1 without TLS.
fn answer(text: &[u8]) -> Option<Method> {
    let role = Role { name: "app".into(), groups: ["staff".into()].into(), ..Role::default() };
    let applies = |rule: &&Rule| match rule.origin {
        Origin::Tcp { network, tls } => network.contains([10, 0, 0, 1].into()) && tls != Some(true),
        Origin::Socket => false,
    };
    let rules = Rules::parse(text, &Facts { major: 16, ..Facts::default() }).rules;
    rules.iter().filter(applies).find_map(|rule| rule.decides(b"shop", &role))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn no_text_trusts_anyone_without_saying_so_or_undoes_an_earlier_reject(text in any_text()) {
        prop_assume!(!text.contains_str("trust"));
        prop_assert_ne!(answer(&text), Some(Method::Trust));
        let rejected = [b"host shop +staff all reject\n", &text[..], b"\n\nhost all all all trust"].concat();
        prop_assert_eq!(answer(&rejected), Some(Method::Reject));
    }

    /// The copy of the rules that the server loaded is kept in this form.
    #[test]
    fn a_line_that_is_written_out_again_means_the_same(text in any_text()) {
        for record in records::split(&text) {
            prop_assert_eq!(records::split(&records::join(&record)), [record]);
        }
    }
}
