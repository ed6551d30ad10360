groups:
  - name: spudsort
    rules:
      - alert: SorterDown
        expr: up{job="spudsort"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Line {{ $labels.line }} does not answer. Check its power, network and password."}

      - alert: SorterNotSorting
        expr: spudsort_sorting == 0 and spudsort_paused == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Line {{ $labels.line }} is neither sorting nor paused. Its page gives the remedy."}

      - alert: SorterFault
        expr: spudsort_fault == 1
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "Line {{ $labels.line }} has the fault {{ $labels.name }}."}

      - alert: RejectsMissed
        expr: >
          increase(spudsort_late_tubers_total[10m]) + increase(spudsort_unreached_tubers_total[10m])
          > 5 + 0.02 * sum without (bank) (increase(spudsort_rejects_total[10m]))
        labels: {severity: warning}
        annotations: {summary: "Line {{ $labels.line }} misses over 2% of its rejects. Check its valves and speed."}

      - alert: TubersUninspected
        expr: >
          increase(spudsort_unseen_tubers_total[10m])
          + sum without (grade) (increase(spudsort_tubers_total{grade="uninspected"}[10m]))
          > 5 + 0.02 * sum without (grade) (increase(spudsort_tubers_total[10m]))
        labels: {severity: warning}
        annotations: {summary: "Line {{ $labels.line }} passes over 2% of its tubers uninspected. Thin the feed."}

      - alert: RejectShareHigh
        expr: >
          sum without (bank) (increase(spudsort_rejects_total[10m]))
          > 50 + 0.4 * sum without (grade) (increase(spudsort_tubers_total[10m]))
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Line {{ $labels.line }} rejects over 40%. Check the crop, the lamps and the recipe."}

      - alert: ValveMarkedDead
        expr: spudsort_dead_valves > 0
        for: 8h
        labels: {severity: warning}
        annotations: {summary: "Line {{ $labels.line }} still has a valve marked dead."}
