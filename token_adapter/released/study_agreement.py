from token_adapter.d2.study.agreement import agreement as agreement
from token_adapter.d2.study.agreement import summarise as summarise
