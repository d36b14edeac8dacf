use crate::history::trace::parse;

const CLEAN: &str = "arrival,duration,count,namespace,priority\n0,1.5,2,a,-1\n10,20,1,,\n";

#[test]
fn a_spreadsheets_file_reads_like_a_clean_one() {
    let clean = parse(CLEAN).unwrap();
    assert_eq!(
        Vec::from_iter(clean.demand.iter().map(|ask| (ask.arrival, ask.duration, ask.count, ask.priority))),
        [(0, 1_500, 2, -1), (10_000, 20_000, 1, 0)]
    );
    for saved in [
        CLEAN.replace(',', ";").replace('.', ","),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " , "),
        CLEAN.replace('\n', "\n\n,,,,\n"),
        format!("\"Jobs, March\",,,,\n\n{CLEAN}"),
        format!("sep=,\n{}", CLEAN.trim_end()),
        "Note,Count,ARRIVAL,Duration,Priority,Namespace\n,1,1e1,20,,\n\"two\nlines\",\"2.0\",0,\"1,5\",-1,a".into(),
    ] {
        assert_eq!(parse(&saved).unwrap(), clean, "{saved}");
    }
    assert_eq!(parse(&format!("{CLEAN}5,5,0")).unwrap().asking_nothing, 1);
}

#[test]
fn an_error_names_the_row_and_the_cause() {
    for (row, cause) in [
        ("x,1,1", "arrival is \"x\"; write a number of seconds"),
        ("1,,1", "duration is empty"),
        ("1,1", "count is empty"),
        ("1,-1,1", "duration is -1; it cannot be negative"),
        ("1798000000000,1,1", "arrival is 1798000000000, which is too large"),
        ("NaN,1,1", "arrival is \"NaN\""),
        ("1,0:30:00,1", "duration is \"0:30:00\""),
        ("1,\"1,200\",1", "duration is \"1,200\", whose comma"),
        ("1,1,200,1,a,0", "it has more fields than the header"),
        ("1,1,1.5", "count is 1.5; write a whole number"),
        ("1,1,1,a,high", "priority is \"high\""),
        ("1,1,1,\"a\n2,2,2,b\n", "a quote is never closed"),
    ] {
        let error = format!("{:#}", parse(&format!("Title\n\n{CLEAN}\n{row}")).unwrap_err());
        assert!(error.starts_with(&format!("row 7: {cause}")), "{error}");
    }
    for (text, cause) in [
        ("", "no column arrival or duration or count"),
        ("arrival;length;count\n1;2;3", "no column duration;"),
        ("arrival;duration;count\n1;3.600;1", "row 2: duration is \"3.600\", whose point"),
        ("arrival,duration,count\n", "no row that asks"),
        ("arrival,count,duration,count\n1,1,1,1", "the column count twice"),
    ] {
        assert!(format!("{:#}", parse(text).unwrap_err()).contains(cause), "{text}");
    }
}

#[test]
fn no_damage_causes_a_panic() {
    let (mut random, pieces) = (fastrand::Rng::with_seed(1), ["\"", ",", ";", "\n", "é", "9e99", "-", "\0", "İ"]);
    let outcomes = (0..2_000).map(|_| {
        let mut text = CLEAN.to_owned();
        for _ in 0..random.u8(1..4) {
            text.insert_str(
                text.floor_char_boundary(random.usize(..=text.len())),
                pieces[random.usize(..pieces.len())],
            );
        }
        parse(&text).is_ok()
    });
    assert!((1..2_000).contains(&outcomes.filter(|is_ok| *is_ok).count()));
}
