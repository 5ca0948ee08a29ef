version: 1
allow: [origin.test]
