# For promtool test rules. Line 1 is well, line 2 is paused, and everything is wrong with line 3.
rule_files: [../../docs/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="spudsort", line="1"}', values: 1x490}
      - {series: 'spudsort_sorting{line="1"}', values: 1x490}
      - {series: 'spudsort_paused{line="1"}', values: 0x490}
      - {series: 'spudsort_fault{line="1", name="heat"}', values: 0x490}
      - {series: 'spudsort_tubers_total{line="1", grade="normal"}', values: 0+1000x490}
      - {series: 'spudsort_tubers_total{line="1", grade="uninspected"}', values: 0+5x490}
      - {series: 'spudsort_unseen_tubers_total{line="1"}', values: 0x490}
      - {series: 'spudsort_rejects_total{line="1", bank="waste"}', values: 0+200x490}
      - {series: 'spudsort_late_tubers_total{line="1"}', values: 0+1x490}
      - {series: 'spudsort_unreached_tubers_total{line="1"}', values: 0x490}
      - {series: 'spudsort_dead_valves{line="1"}', values: 0x490}
      - {series: 'spudsort_sorting{line="2"}', values: 0x490}
      - {series: 'spudsort_paused{line="2"}', values: 1x490}
      - {series: 'up{job="spudsort", line="3"}', values: 0x490}
      - {series: 'spudsort_sorting{line="3"}', values: 0x490}
      - {series: 'spudsort_paused{line="3"}', values: 0x490}
      - {series: 'spudsort_fault{line="3", name="heat"}', values: 1x490}
      - {series: 'spudsort_tubers_total{line="3", grade="normal"}', values: 0+1000x490}
      - {series: 'spudsort_tubers_total{line="3", grade="uninspected"}', values: 0+15x490}
      - {series: 'spudsort_unseen_tubers_total{line="3"}', values: 0+15x490}
      - {series: 'spudsort_rejects_total{line="3", bank="waste"}', values: 0+500x490}
      - {series: 'spudsort_late_tubers_total{line="3"}', values: 0+6x490}
      - {series: 'spudsort_unreached_tubers_total{line="3"}', values: 0+6x490}
      - {series: 'spudsort_dead_valves{line="3"}', values: 1x490}
    promql_expr_test:
      - expr: count by (line) (ALERTS{alertstate="firing"})
        eval_time: 485m
        exp_samples: [{labels: '{line="3"}', value: 7}]
